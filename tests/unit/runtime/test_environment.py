"""What a process is told of its place, and whether it has taken that place."""

import pytest

from elasticjob.protocol import slurm
from elasticjob.protocol.messages import Assignment, Host
from elasticjob.safeguards.training_alone import why_alone

SECOND_POD = {"TORCHELASTIC_RUN_ID": "run", "GROUP_RANK": "1", "WORLD_SIZE": "2"}


def test_slurms_variables_for_uneven_pods():
    hosts = [Host("a", 3), Host("b", 2), Host("c", 2)]
    env = slurm.of_round(Assignment(4, 1, 3, 3, 7, "a", 1, hosts=hosts), rank=4)
    names = ["PROCID", "NTASKS", "NODEID", "NNODES", "STEP_NODELIST", "TASKS_PER_NODE", "GTIDS", "RESTART_COUNT"]
    assert [env[f"SLURM_{name}"] for name in names] == ["4", "7", "1", "3", "a,b,c", "3,2(x2)", "3,4", "3"]
    assert "SLURM_NTASKS_PER_NODE" not in env


@pytest.mark.parametrize(
    ("env", "modules", "in_group", "stores", "fix"),
    [
        (SECOND_POD, ["lightning"], True, ["10.0.0.1"], ""),
        (SECOND_POD, ["accelerate"], False, ["10.0.0.1"], ""),  # RPC
        (SECOND_POD, [], True, ["10.0.0.1", "localhost"], ""),
        (SECOND_POD, [], False, [], ""),  # a sweep under the user's own torchrun
        ({**SECOND_POD, "GROUP_RANK": "0"}, [], True, ["localhost"], ""),
        ({**SECOND_POD, "ELASTICJOB_TRAIN_ALONE": "1"}, ["lightning"], False, [], ""),
        ({}, ["lightning"], False, [], ""),  # a step that a shell runs ahead of torchrun
        (SECOND_POD, [], True, ["127.0.0.1"], "MASTER_ADDR"),
        (SECOND_POD, ["accelerate"], False, [], "ACCELERATE_USE_CPU"),
        ({**SECOND_POD, "ELASTICJOB_LAUNCHER": "Operator"}, [], False, [], "init_process_group"),
    ],
)
def test_who_trains_alone(env, modules, in_group, stores, fix):
    why = why_alone(env, modules, in_group, stores)
    assert fix in why
    assert bool(why) == bool(fix)
