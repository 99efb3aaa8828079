"""The user's image and command stay their own, with either handler."""

import json

import pytest

from tests.support.cluster import WORKER_IMAGE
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


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"rendezvous": {"backend": "C10d"}}, id="asked-for"),
        pytest.param({"container": {"command": None, "args": ["torchrun", SCRIPT]}}, id="no-command"),
    ],
)
@pytest.mark.thorough
def test_the_stock_handler(new_job, settings):
    job = new_job(minReplicas=2, **settings).apply()
    grows_shrinks_and_heals(job)
    assert job.rendezvous["handler"] == "C10d"
    assert len(job.events("StockHandler")) == ("container" in settings)


@pytest.mark.thorough
def test_a_command_that_overwrites_pythonpath(new_job):
    job = new_job(
        nprocPerNode=2, container={"command": ["sh", "-c", f"PYTHONPATH=/mine exec torchrun {SCRIPT}"]}
    ).apply()
    job.trains(4)
    job.event("StockHandler")
    job.reaches("Running")
    assert [member["ranks"] for member in job.rendezvous["members"]] == ["0-1", "2-3"]


def test_words_and_variables_arrive_as_in_a_plain_pod(new_job, cluster):
    words = [
        "two words",
        "it's",
        '"quoted"',
        "$HOME",
        "$$",
        "$(GREETING)",
        "$$(GREETING)",
        "a\nb",
        "",
        "*",
        "`id`",
        "é",
    ]
    env = {"GREETING": "hello", "my.dotted-name": "x=1\ny 'z'\n", "PYTHONPATH": "/job"}
    show = f"import json, os, sys; print(json.dumps([sys.argv[1:], [os.getenv(name) for name in {list(env)[:2]}]]))"
    variables = [{"name": name, "value": value} for name, value in env.items()]
    job = new_job(
        replicas=1, container={"command": ["torchrun", SCRIPT, *words[:4]], "args": words[4:], "env": variables}
    )
    (job.folder / "sitecustomize.py").write_text("THEIRS = True")
    job.order(0, "import sitecustomize; log('env', theirs=sitecustomize.THEIRS, env=dict(os.environ))", "start")
    job.apply()

    plain = {"name": "plain", "image": WORKER_IMAGE, "command": ["python", "-c", show], "args": words, "env": variables}
    pod = {"metadata": {"name": "plain"}, "spec": {"restartPolicy": "Never", "containers": [plain]}}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", **pod})
    try:
        cluster.kubectl("wait", "pod/plain", "--for=jsonpath={.status.phase}=Succeeded")
        expected_words, expected_values = json.loads(cluster.kubectl("logs", "plain").stdout)
    finally:
        cluster.kubectl("delete", "pod/plain")

    job.trains(1)
    assert job.lines("start")[0]["argv"] == expected_words
    (seen,) = job.lines("env")
    assert [seen["env"].get(name) for name in list(env)[:2]] == expected_values == list(env.values())[:2]
    assert seen["env"]["PYTHONPATH"].endswith(":/job")
    assert seen["theirs"]


@pytest.mark.thorough
def test_a_sidecar_and_a_shell_that_keeps_sigterm(new_job):
    job = new_job(minReplicas=1, container={"command": ["sh", "-c", f"torchrun {SCRIPT} && echo uploaded"]})
    template = job.manifest["spec"]["template"]
    template["metadata"] = {"annotations": {"elasticjob.dev/container": "trainer"}}
    sidecar = {
        "name": "sidecar",
        "image": WORKER_IMAGE,
        "command": ["sh", "-c", "trap exit TERM; sleep infinity & wait"],
    }
    template["spec"]["containers"].insert(0, sidecar)
    template["spec"]["terminationGracePeriodSeconds"] = 600
    stayer, leaver = job.apply().trains(2)
    job.scale(1)
    wait_for(lambda: leaver not in job.pods())
    assert job.trains(1) == [stayer]
    job.succeeds()
    wait_for(lambda: job.pods()[stayer]["status"]["phase"] != "Running")
    assert job.logs(stayer).endswith("uploaded\n")


def test_s8_the_commands_own_flags_give_way(new_job):
    flags = ["--standalone", "--nnodes=1", "--rdzv-endpoint", "localhost:0", "--nproc-per-node=3"]
    job = new_job(nprocPerNode=1, container={"command": ["torchrun", *flags, SCRIPT]}).apply()
    job.trains(2)
    assert job.groups() == [2]
    assert job.event("FlagsIgnored")["message"].endswith("--standalone, --nnodes, --rdzv-endpoint")


def test_s8_a_flag_that_cannot_be_overridden(new_job):
    job = new_job(container={"command": None, "args": ["torchrun", "--standalone", SCRIPT]}).apply()
    assert job.reaches("Failed", reason="LauncherFlag")["message"].startswith("--standalone would keep each pod out")
    assert not job.pods()


def test_s9_a_pod_that_trains_alone(new_job):
    job = new_job(container={"command": ["python", "-c", "print('trained')"]}).apply()
    assert "Start the script with torchrun" in job.reaches("Failed", reason="NeverJoined")["message"]
    assert job.logs(job.status["lastFailure"]["pod"]) == "trained\n"


@pytest.mark.thorough
def test_s10_nothing_is_trained_after_a_resize(new_job):
    job = new_job(replicas=1, minReplicas=1).apply()
    job.trains(1)
    job.order(0, "sys.exit(0)", "start")
    job.order(1, "sys.exit(0)", "start")
    job.scale(2)
    job.reaches("Succeeded")
    warning = job.event("NothingTrained")
    assert warning["type"] == "Warning"
    assert "depends on the world size" in warning["message"]
