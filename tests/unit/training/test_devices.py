"""State on a device other than the CPU. Tensors on the meta device stand in for those on a GPU."""

import queue
import types

import pytest
import torch

from elasticjob.training.state.objects import Objects, Progress
from elasticjob.training.state.snapshot import Snapshot
from elasticjob.training.state.tree import NotHandedOver, map_tensors
from elasticjob.training.stores import peers
from tests.scripts.control import make_training


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_tensors_in_extra_return_to_their_device():
    def state(totals):
        model = torch.nn.Linear(1, 1, device="meta")
        return Objects(model, torch.optim.SGD(model.parameters()), {"totals": totals}, Progress())

    saved = state({"losses": [torch.ones(2, device="meta")], "seen": torch.ones(2)}).tree()
    state(totals := {}).restore(map_tensors(saved, lambda key, tensor: torch.ones(tensor.shape)))
    assert (totals["losses"][0].device.type, totals["seen"].device.type) == ("meta", "cpu")


def test_state_travels_in_bounded_pieces_into_the_live_tensors(monkeypatch):
    monkeypatch.setattr(peers, "PIECE_BYTES", 4000)
    wire = queue.SimpleQueue()
    sizes = []
    group = types.SimpleNamespace(
        send=lambda tensor, rank: (wire.put(tensor.clone()), sizes.append(tensor.nbytes)),
        receive=lambda tensor, rank: tensor.copy_(wire.get_nowait()),
    )
    weights = {"plain": torch.randn(3000), "turned": torch.randn(70, 30).T, "empty": torch.ones(0)}
    live = {("model", name): torch.zeros_like(tensor) for name, tensor in weights.items()}
    peers.send(group, {"model": weights}, 1)
    received = peers.receive(group, 0, live, torch.device("cpu"))["model"]
    torch.testing.assert_close(received, weights, rtol=0, atol=0)
    assert all(tensor is live["model", name] for name, tensor in received.items())
    assert max(sizes) == 4000


def test_what_changed_after_a_collective_in_doubt_is_not_handed_over():
    model, optimizer, scheduler = make_training()
    extra = {"scheduler": scheduler, "totals": (totals := {"loss": 0.0})}
    snapshots = Snapshot(Objects(model, optimizer, extra, Progress()))
    optimizer.step()
    scheduler.step()
    totals["loss"] = 0.7
    assert snapshots.tree_after_update(is_in_doubt=False)["extra"]["totals"] == {"loss": 0.7}
    with pytest.raises(NotHandedOver, match="'totals' had changed"):
        snapshots.tree_after_update(is_in_doubt=True)
