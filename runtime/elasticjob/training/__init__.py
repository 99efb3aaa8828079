"""The training library. docs/how-to/use-the-library.md and docs/reference/library.md are its manual."""

from elasticjob.checkpoint_folder import CheckpointError
from elasticjob.training.adapters.steps import Step
from elasticjob.training.data.sampler import Sampler
from elasticjob.training.run import Run, attach
from elasticjob.training.stores.folder import load

__all__ = ["CheckpointError", "Run", "Sampler", "Step", "attach", "load"]
