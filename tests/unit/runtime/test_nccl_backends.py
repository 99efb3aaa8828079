"""Which NCCL backends are trusted to tell of their errors. These are stand-ins with the names of torch's classes."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from elasticjob.upstream import pytorch


class Backend:
    """In torch, every backend inherits these, whether or not it fills them in."""

    error, is_aborted = "SUCCESS", False

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def abort(self):
        self.is_aborted = True

    def _get_sequence_number_for_group(self):
        return 7

    def _get_backend(self, device):
        return self


class Plugin(Backend):
    def _get_backend(self, device):
        raise RuntimeError("No backend type associated with device type cuda")


@pytest.fixture
def world(monkeypatch):
    def make(name, base=Backend):
        backend = type(name, (base,), {})()
        monkeypatch.setattr(c10d, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {}), raising=False)
        monkeypatch.setattr(c10d, name, type(backend), raising=False)
        monkeypatch.setattr(c10d, "_world", SimpleNamespace(pg_map={backend: ("nccl", None)}))
        monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=backend))
        return backend

    return make


@pytest.mark.parametrize("name", ["ProcessGroupNCCL", "ProcessGroupNCCL2"])
def test_a_known_backend_is_asked(world, name):
    backend = world(name)
    assert (pytorch.why_nccl_is_unchecked(), pytorch.hides_nccl_errors(), pytorch.can_abort_nccl()) == ("", False, True)
    assert (pytorch.has_nccl_error(), pytorch.nccl_collectives_started()) == (False, 7)
    backend.error = "TIMEOUT"
    pytorch.abort_collectives()
    assert (pytorch.has_nccl_error(), backend.is_aborted) == (True, True)


@pytest.mark.parametrize("base", [Backend, Plugin])
def test_an_unknown_backend_is_named_and_never_trusted(world, base):
    backend = world("ProcessGroupNCCL3", base)
    assert "does not know the backend ProcessGroupNCCL3 of torch 2." in pytorch.why_nccl_is_unchecked()
    assert (pytorch.hides_nccl_errors(), pytorch.can_abort_nccl()) == (True, False)
    assert len({0, *(pytorch.nccl_collectives_started() for _ in range(3))}) == 4
    pytorch.abort_collectives()
    assert backend.is_aborted


def test_gloo_is_not_taken_for_an_unknown_backend(world):
    world("ProcessGroupGloo")
    assert (pytorch.why_nccl_is_unchecked(), pytorch.hides_nccl_errors()) == ("", False)
