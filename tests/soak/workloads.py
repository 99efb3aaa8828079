"""What the soak's jobs train, and how each one's end is compared with a run that met no fault."""

import dataclasses

import torch

import elasticjob
from tests.support import undisturbed
from tests.support.cluster import ROOT
from tests.support.loopback import free_port
from tests.support.undisturbed import finite
from tests.support.waiting import wait_for

# In float64, so that the order in which ranks add up their gradients stays far below the effect of one wrong step.
_GPT = ["--layers=2", "--width=32", "--context=16", "--learning-rate=3e-4", "--float64", "--save-every=2"]
_STEP_SECONDS = 0.25  # of sleep, which leaves the cores to the pods that start
_MOST_RANKS = 4


@dataclasses.dataclass
class Ending:
    steps: int = 0
    weight_error: float = float("inf")
    missing: list = dataclasses.field(default_factory=list)  # evaluations, saves and the ends of epochs


def _largest_difference(weights, expected):
    return float(torch.stack([(weights[name] - value).abs().max() for name, value in expected.items()]).max())


class Gpt:
    """The example, unchanged or through a script that uses the library."""

    moments = ()

    def __init__(self, strategy, library_script=""):
        self._strategy, self._library_script = strategy, library_script

    def _script(self, scripts, example, checkpoint):
        script = [f"{scripts}/{self._library_script}", example] if self._library_script else [f"{example}/train.py"]
        return [*script, f"--checkpoint={checkpoint}", *_GPT]

    def settings(self):
        script = self._script("/job", "/examples/gpt", "/job/saves/model")
        container = {
            "command": ["torchrun", "/job/timed.py", *script, "--steps=100000000"],
            "env": [{"name": "IDLE_SECONDS", "value": str(_STEP_SECONDS)}],
        }
        return {"resize": {"strategy": self._strategy}, "container": container}

    def prepare(self, job):
        """It takes no orders."""

    def end(self, job):
        load = elasticjob.load if self._library_script else torch.load
        job.patch(suspend=True)
        wait_for(lambda: not job.coordinator(), "the job to stop")  # the pod of a dead node never goes
        soaked, checkpoint = load(job.folder / "saves/model"), job.folder / "reference"
        alone = "OMP_NUM_THREADS=1", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"
        script = self._script(job.folder, ROOT / "examples/gpt", checkpoint)
        job.run_beside("env", *alone, "python", *script, "--save-every=1000000000", f"--steps={soaked['step']}")
        return Ending(soaked["step"], _largest_difference(soaked["model"], load(checkpoint)["model"]))


class _ShortEpochs:
    """A script that takes orders, and ends when it is told to."""

    def __init__(self, script, *flags, step_seconds=_STEP_SECONDS, large_message=2000):
        self._command = ["torchrun", f"/job/{script}", *flags, "--epochs=100000", f"--step-seconds={step_seconds}"]
        self._large_message = large_message

    def settings(self):
        return {"container": {"command": self._command}, "checkpointDir": "/job/saves"}

    def prepare(self, job):
        for rank in range(_MOST_RANKS):
            job.order(rank, f"import hidden_moments; hidden_moments.offer({self._large_message})", "start", always=True)

    def end(self, job):
        reached = max(line["step"] for line in job.lines("step"))
        last = (reached // finite.STEPS_PER_EPOCH + 4) * finite.STEPS_PER_EPOCH  # so every rank hears of it in time
        (job.folder / "partial").write_text(str(last))
        (job.folder / "partial").rename(job.folder / "last-step")
        job.reaches("Succeeded")
        return self._compare(job, last)


def _missing(what, done, last):
    """Each of these is due at the end of every epoch."""
    due = range(finite.STEPS_PER_EPOCH, last + 1, finite.STEPS_PER_EPOCH)
    return [f"{what} at step {step}" for step in due if step not in done]


def _missing_last_save(job, last, expected):
    """The library may skip a save at an interval, but never the last one."""
    saved = elasticjob.load(job.folder / "saves")
    is_right = saved["step"] == last and _largest_difference(saved["model"], expected) < undisturbed.TOLERANCE
    return [] if is_right else [f"save at step {last}"]


class Epochs(_ShortEpochs):
    moments = ("evaluation", "save", "transfer")

    def __init__(self, *flags, **options):
        super().__init__("epochs.py", "--save-every=10", *flags, **options)

    def _compare(self, job, last):
        models = undisturbed.models(last)
        weights = models[last].state_dict()
        missing = _missing("evaluation", undisturbed.evaluated_steps(job, models), last)
        missing += _missing_last_save(job, last, weights)
        return Ending(last, _largest_difference(undisturbed.exported(job), weights), missing)


class Gan(_ShortEpochs):
    moments = ("between_updates", "save", "transfer")

    def __init__(self):
        super().__init__("gan.py", "--save-every=10", "--fused")

    def _compare(self, job, last):
        expected = undisturbed.gan_weights(last)
        errors = torch.tensor(list(map(_largest_difference, undisturbed.exported(job), expected)))
        return Ending(last, float(errors.max()), _missing_last_save(job, last, expected[0]))


class Trainer(_ShortEpochs):
    moments = ("evaluation", "save", "transfer")

    def __init__(self, framework):
        super().__init__("tails.py", framework, f"--every={finite.STEPS_PER_EPOCH}")
        self._framework = framework

    def settings(self):
        return {**super().settings(), "resize": {"attach": {"globalBatch": finite.GLOBAL_BATCH}}}

    def _compare(self, job, last):
        models = undisturbed.models(last, schedule_every=1)

        def is_saved(step):
            path = undisturbed.trainer_save(job, self._framework, step)
            weights = models[step].state_dict()
            return path.exists() and _largest_difference(undisturbed.weights_in(path), weights) < undisturbed.TOLERANCE

        missing = _missing("evaluation", undisturbed.evaluated_steps(job, models), last)
        missing += _missing("save", set(filter(is_saved, {line["step"] for line in job.lines("saved", rank=0)})), last)
        missing += _missing("end of the epoch", {line["step"] for line in job.lines("epoch_end", rank=0)}, last)
        return Ending(last, _largest_difference(undisturbed.exported(job), models[last].state_dict()), missing)
