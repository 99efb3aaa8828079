"""Kinds of failure that people have reported. The job's brief alone gives the culprit, the cause and the fix."""

import pytest

from tests.support.waiting import wait_for


def case(name, *phrases, is_usual=False):
    return pytest.param(name, phrases, id=name, marks=[] if is_usual else pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        case("own_address", "different addresses: rank 0 at 127.0.0.1:", "Keep the MASTER_ADDR", is_usual=True),
        case("segmentation_fault", "Rank 1 in", "after step 21, at reported.py:", "in native_kernel", is_usual=True),
        case("unequal_shards", "Rank 1 left the training loop after 20 steps", "the same number of batches"),
        case("stops_early_alone", "Rank 1 left the training loop after 30 steps", "as with early stopping"),
        case("evaluates_through_ddp", "Rank 0 called the DDP model at reported.py:", "call model.module"),
        case("killed", "Rank 1 in", "SIGKILL. That was after step 21", "no lack of memory"),
        case("unused_in_some_batches", "Rank 1 in", "find_unused_parameters=True"),
        case("nccl_internal_error", "NCCL_DEBUG=WARN"),
        case("rank_beyond_the_world", "Rank 0 of 2 has called itself rank 1 of 2", "Keep the RANK"),
        case("some_see_a_checkpoint", "Rank 1 did not enter the broadcast at reported.py:", "the same collectives"),
        case("shards_without_metadata", "step-7/.metadata", "Check the path"),
        case("too_many_files", "Rank 0 in", "ran out of file descriptors", "clone them"),
        case("loader_killed", "Rank 1 in", "DataLoader worker", "fewer workers"),
        case("loader_deadlock", "for rank 1", "waiting for its DataLoader", "multiprocessing_context"),
        case("models_differ", "Build the same model on every rank"),
        case("marked_twice", "use_reentrant=False"),
        case("local_rank_flag", "torch.distributed.launch adds --local-rank"),
        case("no_process_group", "Call torch.distributed.init_process_group before that line"),
        case("each_makes_the_folder", "FileExistsError", "exist_ok=True"),
        case("reads_during_a_save", "Rank 1 in", "wait at a barrier"),
    ],
)
def test_the_brief_explains(new_job, name, phrases):
    launcher = ["python", "-m", "torch.distributed.launch"] if name == "local_rank_flag" else ["torchrun"]
    container = {"command": [*launcher, "/job/reported.py", name], "env": [{"name": "FOLDER", "value": "/job"}]}
    job = new_job(name.replace("_", "-"), container=container).apply()
    wait_for(lambda: job.condition("Failed") or job.status.get("problem"), seconds=180)
    assert [phrase for phrase in phrases if phrase not in job.status["brief"]] == []
    assert not job.events("NodeAvoided")
