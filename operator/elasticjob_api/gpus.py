"""Which of a container's resources are GPUs."""

from elasticjob_api import Object

_DEVICES = ("/gpu", "/gpu.shared")  # of any vendor
_HINTS = ("gpu", "/mig-")  # Kubeflow takes every name with the first for a GPU


def counted(limits: Object) -> dict[str, int]:
    """The limits that are a number of GPUs."""
    return {name: int(limit) for name, limit in limits.items() if name.endswith(_DEVICES) and str(limit).isdecimal()}


def uncounted(limits: Object) -> list[str]:
    """The limits that give a GPU or a part of one, in another unit, such as its memory."""
    names = (name for name, limit in limits.items() if str(limit) != "0" and name not in counted(limits))
    return [name for name in names if any(hint in name.lower() for hint in _HINTS)]
