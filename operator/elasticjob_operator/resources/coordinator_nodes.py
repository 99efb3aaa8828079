"""Where the coordinator runs: on a node that can run the workers' image, and if possible on one that has it."""

from collections.abc import Sequence

from elasticjob_api import Object
from elasticjob_api.spec import Spec

_REQUIRED, _PREFERRED = (f"{kind}DuringSchedulingIgnoredDuringExecution" for kind in ("required", "preferred"))
_PLATFORM = ("kubernetes.io/arch", "kubernetes.io/os")
_WEIGHT = 10  # well below that of steering away from a node


def coordinator_placement(spec: Spec, worker_nodes: Sequence[str]) -> Object:
    """Fields of the pod's spec. What rendezvous.coordinator says replaces them."""
    template, chosen = spec.template.spec.to_json(), spec.rendezvous.coordinator
    selector = template.get("nodeSelector", {})
    terms = template.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms", [])
    is_placed = chosen.node_selector is not None or chosen.affinity is not None
    preferred = [] if is_placed else _like_the_workers(selector, terms, worker_nodes)
    # With a surplus, the template says which nodes are safe.
    if is_placed or spec.surplus is None:
        selector = {key: value for key, value in selector.items() if key in _PLATFORM}
        platforms = [
            [each for each in term.get("matchExpressions", []) if each.get("key") in _PLATFORM] for term in terms
        ]
        terms = [{"matchExpressions": each} for each in platforms] if all(platforms) else []  # any one term is enough
    affinity = {
        **({_REQUIRED: {"nodeSelectorTerms": terms}} if terms else {}),
        **({_PREFERRED: [{"weight": _WEIGHT, "preference": term} for term in preferred]} if preferred else {}),
    }
    tolerations = [*template.get("tolerations", []), *_gpu_tolerations(spec)]
    fields = {"nodeSelector": selector, "affinity": affinity and {"nodeAffinity": affinity}, "tolerations": tolerations}
    return {name: value for name, value in fields.items() if value}


def _like_the_workers(selector: Object, terms: list[Object], nodes: Sequence[str]) -> list[Object]:
    labels = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
    named = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in nodes]
    return [*([{"matchExpressions": labels}] if labels else []), *terms, *named]


def _gpu_tolerations(spec: Spec) -> list[Object]:
    """Clusters add these to a pod that asks for GPUs. A coordinator that must run on the workers' nodes needs them."""
    names = spec.template.trainer.gpu_limits if spec.surplus is not None else {}
    return [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in names]
