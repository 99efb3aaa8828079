"""Who may call a job's pods."""

from collections.abc import Iterator

from elasticjob.protocol.settings import CONTROL_PORT, STORE_PORT
from elasticjob_api import Object, names
from elasticjob_api.job import Job
from elasticjob_api.template import PodTemplate
from elasticjob_operator.resources import common

OPERATOR_LABELS = {"app.kubernetes.io/name": "elasticjob", "app.kubernetes.io/component": "operator"}
_SCRAPED_PORT = "prometheus.io/port"


def network_policies(job: Job, config: common.Config) -> list[Object]:
    return [_of_coordinator(job, config), _of_workers(job, config)] if config.network_policy else []


def _policy(job: Job, name: str, pods: Object, rules: list[Object]) -> Object:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": common.metadata(job, name),
        "spec": {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": rules},
    }


def _host_roles(job: Job) -> list[str]:
    return [name for name, role in job.spec.roles.items() if role.template.spec.to_json().get("hostNetwork")]


def _from_the_job(job: Job, config: common.Config) -> Object:
    """A pod with hostNetwork looks like its node. Without the nodes' addresses, the rule must admit everybody."""
    own = {"podSelector": {"matchLabels": common.labels(job)}}
    if not _host_roles(job):
        return {"from": [own]}
    return {"from": [own, *({"ipBlock": {"cidr": cidr}} for cidr in config.node_cidrs)]} if config.node_cidrs else {}


def _of_coordinator(job: Job, config: common.Config) -> Object:
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": config.namespace}},
        "podSelector": {"matchLabels": OPERATOR_LABELS},
    }
    rules = [
        {**_from_the_job(job, config), "ports": [common.port(STORE_PORT), common.port(CONTROL_PORT)]},
        {"from": [operator], "ports": [common.port(CONTROL_PORT)]},
    ]
    return _policy(job, job.runtime_name, {"matchLabels": common.labels(job, names.COORDINATOR)}, rules)


def _of_workers(job: Job, config: common.Config) -> Object:
    """Their store and their collectives have no authentication, and use any free port."""
    # What a policy does to a pod with hostNetwork is not defined.
    others = {"key": names.ROLE_LABEL, "operator": "NotIn", "values": [names.COORDINATOR, *_host_roles(job)]}
    declared = sorted({each for role in job.spec.roles.values() for each in _declared_ports(role.template)})
    rules = [_from_the_job(job, config), *([{"ports": [common.port(*each) for each in declared]}] if declared else [])]
    pods = {"matchLabels": common.labels(job), "matchExpressions": [others]}
    return _policy(job, f"{job.runtime_name}-workers", pods, rules)


def _declared_ports(template: PodTemplate) -> Iterator[tuple[int, str]]:
    """Leaves out what is not valid. The API server names that when it refuses the pod."""
    spec, annotations = template.spec.to_json(), (template.metadata and template.metadata.annotations) or {}
    containers = [*_objects(spec["containers"]), *_objects(spec.get("initContainers"))]
    ports = [port for container in containers for port in _objects(container.get("ports"))]
    for port in [*ports, {"containerPort": annotations.get(_SCRAPED_PORT)}]:
        number, protocol = str(port.get("containerPort")), port.get("protocol") or "TCP"
        if number.isdecimal() and len(number) <= 5 and 0 < int(number) < 65536 and protocol in ("TCP", "UDP", "SCTP"):
            yield int(number), protocol


def _objects(value: object) -> list[Object]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
