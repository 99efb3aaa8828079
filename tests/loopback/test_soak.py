"""The soak's own checks, with a few faults. `make soak` has a thousand."""

import random

from tests.soak.faults import LoopbackFaults
from tests.soak.run import Soak, job_settings
from tests.soak.workloads import Gpt


def test_a_gpt_ends_with_the_weights_of_a_run_that_met_no_fault(new_job):
    chance, gpt = random.Random(0), Gpt("Auto")
    job = new_job(**{**job_settings(gpt, LoopbackFaults), "replicas": 2, "minReplicas": 1}).apply()
    result = Soak(job, gpt, LoopbackFaults(job, chance), chance).run(["kill_process", "kill_coordinator", "freeze_pod"])
    assert result.has_passed, result
    assert (result.faults, result.restarts) == (3, 1)
