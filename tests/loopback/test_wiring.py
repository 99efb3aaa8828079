"""The user's command stays their own, with either handler."""

from tests.support.job import SCRIPT
from tests.support.waiting import wait_for


def grows_shrinks_and_heals(job):
    first, second = job.trains(2)
    job.scale(3)
    *survivors, third = job.trains(3)
    assert survivors == [first, second]
    job.delete_pod(first)
    wait_for(lambda: job.lines("step", pod=f"{job.name}-worker-3"))
    assert job.trains(3)[:2] == [second, third]
    job.scale(2)
    assert job.trains(2) == [second, third]
    assert job.resumed_without_loss()
    assert (job.reaches("Resizing", "False") and job.rendezvous)["worldSize"] == 2
    job.assert_free(second, third)
    job.succeeds()


def test_the_stock_handler(new_job):
    job = new_job(minReplicas=2, rendezvous={"backend": "C10d"}).apply()
    grows_shrinks_and_heals(job)
    assert (job.rendezvous["handler"], job.warnings()) == ("C10d", [])
    assert {entry["strategy"] for entry in job.status["history"]} == {"Restart"}


def test_a_container_without_a_command_gets_the_stock_handler(new_job):
    job = new_job(minReplicas=1, container={"command": None, "args": ["torchrun", SCRIPT]}).apply()
    first, _ = job.trains(2)
    job.scale(1)
    assert job.trains(1) == [first]
    job.succeeds()
    assert (job.rendezvous["handler"], job.warnings()) == ("C10d", ["StockHandler"])


def test_a_command_that_overwrites_pythonpath(new_job):
    job = new_job(
        nprocPerNode=2, container={"command": ["sh", "-c", f"PYTHONPATH=/mine exec torchrun {SCRIPT}"]}
    ).apply()
    job.trains(4)
    job.event("StockHandler")
    job.reaches("Running")
    assert [member["ranks"] for member in job.rendezvous["members"]] == ["0-1", "2-3"]


def test_the_commands_own_flags_give_way(new_job):
    flags = ["--standalone", "--nnodes=1", "--rdzv-endpoint", "localhost:0", "--nproc-per-node=3"]
    job = new_job(nprocPerNode=1, container={"command": ["torchrun", *flags, SCRIPT]}).apply()
    job.trains(2)
    assert job.groups() == [2]
    assert job.event("FlagsIgnored")["message"].endswith("--standalone, --nnodes, --rdzv-endpoint")


def test_a_flag_that_cannot_be_overridden(new_job):
    job = new_job(container={"command": None, "args": ["torchrun", "--standalone", SCRIPT]}).apply()
    assert job.reaches("Failed", reason="LauncherFlag")["message"].startswith("--standalone would keep each pod out")
    assert not job.pods()


def test_a_pod_that_trains_alone(new_job):
    job = new_job(container={"command": ["python", "-c", "print('trained')"]}).apply()
    assert "Start the script with torchrun" in job.reaches("Failed", reason="NeverJoined")["message"]
    assert job.logs(job.status["lastFailure"]["pod"]) == "trained\n"


def test_nothing_is_trained_after_a_resize(new_job):
    job = new_job(replicas=1, minReplicas=1).apply()
    job.trains(1)
    job.order(0, "sys.exit(0)", "start")
    job.order(1, "sys.exit(0)", "start")
    job.scale(2)
    job.reaches("Succeeded")
    warning = job.event("NothingTrained")
    assert warning["type"] == "Warning"
    assert "depends on the world size" in warning["message"]
