"""The script is at fault, and `kubectl describe` says how."""

import os
import re
import signal

import pytest

from tests.support.commands import other_torch
from tests.support.job import SCRIPT
from tests.support.waiting import wait_for


def failure(job):
    return wait_for(lambda: job.status.get("lastFailure"))


def test_the_first_rank_is_blamed_once(new_job):
    job = new_job(nprocPerNode=2).apply()
    pods = job.trains(4)
    # It closes its sockets first and dawdles, so the others fail, and exit, before it does.
    job.order(
        3, "try:\n    raise ValueError('bad \\x1b[31mbatch')\nfinally:\n    dist.destroy_process_group(); time.sleep(1)"
    )
    last = failure(job)
    assert (last["pod"], last["rank"], last["reason"], last["exitCode"]) == (pods[3], 3, "ScriptError", 1)
    assert 'File "order.py", line 2' in last["message"]
    assert last["message"].endswith("ValueError: bad batch")
    assert "advice" not in last
    assert job.causes(2) == ["Started", "Fault"]
    assert job.trains(4) == pods
    assert job.resumed_without_loss()
    assert job.status["restarts"] == 1
    assert "ValueError: bad" in job.logs(pods[3])
    assert "Connection" in job.all_logs()  # the peers that notice later may be stopped before they print it

    job.delete_pod(pods[3])
    wait_for(lambda: pods[3] not in job.pods())
    assert job.event("ScriptError")["message"].startswith("Restart 1 of 3. Rank 3 in ")
    assert "1 of 3 restarts used. Rank 3 in " in job.status["brief"]
    assert job.status["lastFailure"] == last


@pytest.mark.parametrize(
    "flag",
    [
        "--monitor-interval=5",
        "--tee=3",
        "--run-path",
    ],
)
def test_the_error_is_found_and_the_log_is_whole(new_job, flag):
    # With --run-path, Python does not look beside the script for its imports.
    container = {"command": ["torchrun", flag, SCRIPT], "env": [{"name": "PYTHONPATH", "value": "/job"}]}
    job = new_job(replicas=1, failurePolicy={"maxRestarts": 0}, container=container)
    job.order(0, "for line in range(20_000): print(f'<{line}>', file=sys.stderr)\nraise KeyError('lr')")
    job.apply().reaches("Failed")
    assert failure(job)["message"].endswith("KeyError: 'lr'")
    # With --tee, torch puts its prefix before each piece that it reads, even in the middle of a line.
    log = job.logs(failure(job)["pod"]).replace("[default0]:", "")
    assert re.findall(r"^<(\d+)>$", log, re.MULTILINE) == list(map(str, range(20_000)))


def test_a_signal_again_and_again(new_job):
    job = new_job(failurePolicy={"maxRestarts": 2}, resize={"strategy": "Restart"})
    job.order(1, "os.kill(os.getpid(), 11)", always=True)
    job.apply().reaches("Failed", reason="RestartsExhausted")
    last = failure(job)
    assert (last["rank"], last["reason"], last["signal"], last["exitCode"]) == (1, "Killed", "SIGSEGV", 139)
    assert (job.status["restarts"], len(job.lines("start", rank=1))) == (2, 3)
    closed = job.rendezvous["lastClosed"]
    assert (closed["by"], closed["reason"], closed["action"]) == (last["pod"], "RestartsExhausted", "JobFailed")
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods().values()} == {"Failed"} and not job.coordinator())
    assert '"event": "start"' in job.logs(last["pod"])


def test_slow_noticers_enter_together(new_job):
    job = new_job(replicas=3, minReplicas=1).apply()
    pods = job.trains(3)
    # Rank 2 would notice the fault ten minutes late, and does not even stop when asked.
    job.order(2, "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); log('asleep'); time.sleep(600)")
    wait_for(lambda: job.lines("asleep"))
    os.kill(job.lines("start", pod=pods[0])[0]["pid"], signal.SIGKILL)
    assert job.causes(2) == ["Started", "Fault"]
    assert job.trains(3) == pods
    assert job.groups() == [3, 3]


def test_rank_zero_dies_while_saving(new_job):
    job = new_job().apply()
    pods = job.trains(2)
    job.order(0, "while not (FOLDER / 'go').exists(): time.sleep(0.1)\nraise OSError('disk full')", "end")
    job.finish()
    wait_for(lambda: job.has_finished(pods[1]))
    (job.folder / "go").touch()
    assert failure(job)["message"].endswith("OSError: disk full")
    assert "round 2" in job.reaches("Succeeded")["message"]
    assert (len(job.lines("end", rank=0)), len(job.lines("end", rank=1))) == (1, 2)


def test_exit_code_rules_and_the_refill(new_job):
    rules = [
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [1]}},
    ]
    job = new_job(replicas=1, failurePolicy={"rules": rules}).apply()
    for round_number, (code, restarts) in enumerate([(75, 0), (1, 1)], start=2):
        job.trains(1)
        job.order(0, f"sys.exit({code})")
        job.causes(round_number)
        assert (failure(job)["exitCode"], job.status["restarts"]) == (code, restarts)
    job.patch(failurePolicy={"resetAfterSeconds": 1})
    job.event("BudgetRefilled")
    assert job.status["restarts"] == 0
    job.trains(1)
    job.order(0, "sys.stderr.write('bad config\\n'); sys.exit(42)")
    assert job.reaches("Failed", reason="FailureRule")["message"].endswith("exited with code 42: bad config")


def test_known_causes_are_named(new_job):
    """Each error is really caused, one after the other."""
    ignore = [{"action": "Ignore", "onExitCodes": {"operator": "NotIn", "values": [255]}}]
    job = new_job(replicas=1, resize={"strategy": "WarmRestart"}, failurePolicy={"rules": ignore}).apply()
    torn = (
        "a, b = open('c.pt', 'wb'), open('c.pt', 'wb')\n"  # two writers, as when every rank saves
        "torch.save(torch.ones(5000), a); a.close(); torch.save({'step': torch.zeros(9)}, b); b.close()\n"
        "torch.load('c.pt')"
    )
    second_store = "import subprocess; sys.exit(subprocess.call([sys.executable, '-c', {!r}]))".format(
        "import torch.distributed as d; d.init_process_group('gloo')"
    )
    causes = [
        ("TornCheckpoint", torn),
        ("DoubleLaunch", "import subprocess; sys.exit(subprocess.call(['torchrun', __file__]))"),
        ("DoubleLaunch", second_store),
        ("MissingModule", "import no_such_module"),
        ("OutOfMemory", "torch.empty(1 << 50)"),
        ("ScriptError", "raise RuntimeError('x' * 100_000_000 + ' the end')"),
        ("ScriptError", "os.write(2, b'caf\\xe9 \\xff\\x00\\x07\\n'); os._exit(3)"),
    ]
    for number, (reason, code) in enumerate(causes, start=1):
        job.order(0, code)
        wait_for(lambda number=number: job.status.get("lastFailure", {}).get("round") == number)
        last = job.status["lastFailure"]
        assert (last["reason"], "advice" in last) == (reason, reason != "ScriptError"), last
        assert len(last["message"].encode()) <= 2000
        assert last["message"].replace("\n", "").isprintable()
    assert last["message"] == "caf\ufffd \ufffd"
    job.trains(1)


def test_a_command_without_a_launcher(new_job):
    job = new_job(replicas=3, failurePolicy={"maxRestarts": 1}, container={"command": ["python", SCRIPT]}).apply()
    job.reaches("Failed", reason="RestartsExhausted")
    assert failure(job)["reason"] == "NoLauncher"
    assert "launcher: Operator" in failure(job)["advice"]
    assert len(job.events("NoLauncher")) == 1  # three pods failed together, for one restart


@pytest.mark.parametrize(
    "stuck",
    [
        pytest.param("while True: time.sleep(0.2)", id="polling"),
        pytest.param("import re; re.match('(a+)+b', 'a' * 99)", id="spinning-in-c"),
        pytest.param("import ctypes; ctypes.PyDLL(None).sleep(600)", id="c-with-the-gil"),
    ],
)
def test_a_hang_names_the_odd_rank(new_job, stuck):
    job = new_job(replicas=1, nprocPerNode=3).apply()
    pods = job.trains(3)
    job.patch(failurePolicy={"hangTimeoutSeconds": 8})
    job.order(1, f"def load_shard():\n    {stuck}\nload_shard()")
    last = failure(job)
    assert (last["reason"], last["rank"], last["pod"]) == ("Hang", 1, pods[1])
    cause, *stacks = last["message"].splitlines()
    assert re.fullmatch(
        r"No progress for 8 s\. Ranks 0, 2 waited in all_reduce .* for rank 1, .* in load_shard\.", cause
    )
    assert stacks[:2] == ["rank 1:", "  order.py:2 in load_shard"]
    assert "ranks 0, 2:" in last["message"]
    assert "order.py:2 in load_shard" in job.event("Hang")["message"]
    job.trains(3)
    assert job.status["restarts"] == 1


@pytest.mark.parametrize("old", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["newest", "oldest"])
def test_a_slow_quiet_script_is_left_alone(new_job, cluster, old):
    job = new_job(**(other_torch(cluster, "2.1") if old else {})).apply()
    job.trains(2)
    job.patch(failurePolicy={"hangTimeoutSeconds": 4})
    collectives = "for _ in range(5): time.sleep(2); dist.barrier()\n"
    computing = "end = time.time() + 10\nwhile time.time() < end: torch.eye(500) @ torch.eye(500)\n"
    for rank, code in enumerate([collectives + computing, collectives]):
        job.order(rank, f"{code}log('awake')", "end")
    job.succeeds()
    assert len(job.lines("awake")) == 2
    job.assert_free()


@pytest.mark.parametrize("forms_a_group", [True, False])
def test_a_script_may_step_before_it_forms_its_group_but_not_end_without_one(new_job, forms_a_group):
    job = new_job(
        launcher="Operator", container={"command": ["python", "/job/early.py"]}, resize={"strategy": "Restart"}
    )
    script = "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1).step()\n"
    (job.folder / "early.py").write_text(script + "torch.distributed.init_process_group('gloo')" * forms_a_group)
    job.apply().reaches("Succeeded") if forms_a_group else job.apply().reaches("Failed", reason="LoneWorld")
