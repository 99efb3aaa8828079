"""Finds the cluster, the credentials and the namespace as kubectl would."""

import logging
import os
from logging.handlers import BufferingHandler
from pathlib import Path

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from kubectl_elasticjob.errors import PluginError
from kubectl_elasticjob.options import Target

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def load(target: Target) -> tuple[Configuration, str]:
    """The client's settings, and the namespace."""
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [target.kubeconfig] if target.kubeconfig else listed.split(os.pathsep)
    settings = Configuration()
    try:
        files = [path for path in (Path(path).expanduser() for path in paths if path) if _has_content(path)]
        if files:
            namespace = _from_files(files, target.context, settings)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not (target.kubeconfig or target.context):
            load_incluster_config(settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            raise PluginError(f"no kubeconfig at {', '.join(paths)}; give --kubeconfig, or set KUBECONFIG")
    except yaml.YAMLError:  # its message would quote the file, credentials and all
        raise PluginError(f"the kubeconfig ({', '.join(paths)}) is not valid YAML") from None
    except (ConfigException, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise PluginError(f"cannot use the kubeconfig ({', '.join(paths)}): {error}") from None
    return settings, target.namespace or namespace


def _has_content(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)


def _from_files(files: list[Path], context: str | None, settings: Configuration) -> str:
    merger = KubeConfigMerger(os.pathsep.join(map(str, files)))
    # For kubectl the first file's current context wins, and for the client the last one's.
    context = context or next(filter(None, (file.get("current-context") for file in merger.config_files.values())), "")
    if not context:
        raise PluginError("the kubeconfig has no current context; give --context")
    if context not in [entry["name"] for entry in merger.config.value["contexts"]]:
        raise PluginError(f'the kubeconfig has no context "{context}"')
    loader = KubeConfigLoader(merger.config, context, config_base_path=None, config_persister=merger.save_changes)
    _log_in(loader, settings)
    if not hasattr(loader, "host"):  # the client would try localhost
        raise PluginError(f'the cluster of context "{context}" has no server')
    chosen = loader.current_context["context"]
    return str(chosen.get("namespace") or "default")


def _log_in(loader: KubeConfigLoader, settings: Configuration) -> None:
    """The client only logs that a credential program failed, and goes on as nobody."""
    complaints = BufferingHandler(capacity=100)
    complaints.setLevel(logging.ERROR)
    logging.root.addHandler(complaints)  # it stays, to keep the libraries' own warnings off the terminal
    loader.load_and_set(settings)
    if complaints.buffer:
        raise PluginError(f"cannot get credentials: {complaints.buffer[0].getMessage()}")
