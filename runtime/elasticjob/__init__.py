"""The part of ElasticJob that runs in users' pods. It needs only the standard library and torch.

Every Python in a pod imports this module, so the training library, and torch with it, is loaded on first use.
"""

__version__ = "0.3.0"
__all__ = ["CheckpointError", "Run", "Sampler", "Step", "attach", "load"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from elasticjob.training import CheckpointError, Run, Sampler, Step, attach, load


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'elasticjob' has no attribute {name!r}")
    return getattr(__import__("elasticjob.training").training, name)
