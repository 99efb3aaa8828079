"""What the operator makes of pods, commands and errors."""

import pytest

from elasticjob.protocol.messages import Failure
from elasticjob.protocol.peer_errors import is_peer_error
from elasticjob_api.command import hook_can_load, rendezvous_flags
from elasticjob_api.pods import parse_pod
from elasticjob_api.template import Container
from elasticjob_operator.controller.cache import PodCache
from elasticjob_operator.policy.judge.diagnosis import diagnose


def body(name="demo-worker-0", version=1, **status):
    metadata = {"name": name, "uid": name, "resourceVersion": str(version), "creationTimestamp": "2027-01-01T00:00:00Z"}
    metadata |= {"labels": {}, "annotations": {"elasticjob.dev/container": "trainer"}}
    return {"metadata": metadata, "spec": {}, "status": status}


def exited(code, reason, name="trainer"):
    return [{"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}}]


@pytest.mark.parametrize(
    ("status", "disrupted"),
    [
        ({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}, True),
        ({"conditions": [{"type": "TerminationTarget", "status": "True"}]}, True),
        ({"conditions": [{"type": "DisruptionTarget", "status": "False"}]}, False),
        ({"reason": "Terminated", "message": "Pod was terminated in response to imminent node shutdown."}, True),
        ({"reason": "UnexpectedAdmissionError"}, True),
        ({"reason": "DeadlineExceeded"}, False),
        ({"containerStatuses": exited(255, "Unknown")}, True),
        ({"containerStatuses": exited(137, "OOMKilled")}, False),
        ({"initContainerStatuses": exited(1, "Error", "download")}, False),
    ],
)
def test_disruptions(status, disrupted):
    assert bool(parse_pod(body(phase="Failed", **status)).disruption) == disrupted


def test_the_cache_never_goes_back():
    cache = PodCache()
    cache.put(body("missed-deletion", 1))
    cache.put(body("newer", 12, podIP="new"))
    cache.put(body("deleted", 11), deleted=True)
    cache.replace({"metadata": {"resourceVersion": "10"}, "items": [body(n, 5) for n in ("newer", "deleted", "same")]})
    assert not cache.put(body("missed-deletion", 2))
    assert not cache.put(body("newer", 11, podIP="old"))
    assert {name: pod.address for name, pod in cache.pods.items()} == {"newer": "new", "same": ""}


@pytest.mark.parametrize(
    ("command", "args", "flags", "hooked"),
    [
        (["torchrun", "--rdzv_backend=static", "train.py", "--nnodes=2"], [], ["--rdzv_backend"], True),
        (["torchrun", "-m", "train", "--standalone"], [], [], True),
        (["python", "-m", "torch.distributed.run", "--nnodes", "2", "-m", "x"], [], ["--nnodes"], True),
        (["python", "train.py", "--standalone"], [], [], True),
        (None, ["--standalone", "train.py"], ["--standalone"], False),
        (["sh", "-c"], ["PYTHONPATH=. torchrun --standalone t.py"], ["--standalone"], False),
        (["sh", "-c"], ['PYTHONPATH="src:${PYTHONPATH}" torchrun t.py'], [], True),
    ],
)
def test_launcher_flags(command, args, flags, hooked):
    container = Container(name="trainer", image="image", command=command, args=args)
    assert (rendezvous_flags(container), hook_can_load(container, "InCommand")) == (flags, hooked)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        # A CPU cannot cause these three. The cluster tests cause the others for real.
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "CudaOutOfMemory"),
        ("Last error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "DuplicateGpu"),
        ("torch.AcceleratorError: CUDA error: invalid device ordinal", "DuplicateGpu"),
        ("ValueError: out of patience", "ScriptError"),
        ("EOFError: EOF when reading a line", "ScriptError"),
        ("OSError: [Errno 28] No space left on device: '/data/out'", "DiskFull"),
        ("OSError: [Errno 98] Address already in use", "ScriptError"),
        ("ModuleNotFoundError: No module named 'apex'\n\nDuring handling:\n\nValueError: no", "ScriptError"),
    ],
)
def test_only_known_errors_are_named(message, reason):
    assert diagnose(Failure(0, 1, message)) == reason


def test_a_kill_is_called_memory_only_if_the_kernel_says_so():
    assert diagnose(Failure(0, -9, "")) == "Killed"
    assert diagnose(Failure(0, -9, "", out_of_memory=True)) == "OutOfMemory"


def test_a_scripts_own_network_error_is_no_echo():
    assert not is_peer_error("urllib3.exceptions.ProtocolError: ConnectionResetError(104, 'Connection reset by peer')")
    assert not is_peer_error("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE")
