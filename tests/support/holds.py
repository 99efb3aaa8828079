"""Holds a rank at a chosen point of its script, so that a fault strikes exactly there."""

import uuid

from tests.support.waiting import wait_for


class Hold:
    def __init__(self, job, rank, moment, when="True", how="hold(name)"):
        """It happens once, to that rank or to the first of a list of them.

        `when` is a condition on the script's names, and `how` is a call in tests/scripts/mishaps.py.
        """
        self._job, self._name = job, f"{moment}-{uuid.uuid4().hex[:6]}"
        code = f"import mishaps\nname = {self._name!r}\nif ({when}) and mishaps.is_first(name): mishaps.{how}"
        for each in rank if isinstance(rank, list) else [rank]:
            job.order(each, code, moment, always=True)

    def is_reached(self, seconds=180):
        """Waits until it is, or until the job has ended without it."""
        wait_for(lambda: self._lines() or has_ended(self._job), f"a rank to be held at {self._name}", seconds)
        return bool(self._lines())

    def wait(self):
        """Returns the pod that is held."""
        assert self.is_reached(), f"the job ended before {self._name}"
        return self._lines()[0]["pod"]

    def kill(self):
        self._job.kill(self.wait())

    def release(self):
        (self._job.folder / f"{self._name}.released").touch()

    def withdraw(self):
        (self._job.folder / f"{self._name}.taken").touch()
        self.release()

    def _lines(self):
        return self._job.lines("held", name=self._name)


def has_ended(job):
    """Returns the phase in which it has."""
    phase = job.status.get("phase")
    return phase in ("Succeeded", "Failed") and phase


def suspend(job):
    job.patch(suspend=True)
    wait_for(lambda: not job.pods() and not job.coordinator(), "the suspended job's pods to go")
