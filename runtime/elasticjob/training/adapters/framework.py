"""What the adapters for Trainer and Lightning share. They import no framework, and use the script's own."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from elasticjob.hooks.installed import callers, module_of
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import variable
from elasticjob.protocol.summaries import Hold
from elasticjob.protocol.text import count
from elasticjob.training.data import dealing
from elasticjob.training.data.dealing import Layout
from elasticjob.training.data.dealt_loader import Deal, DealtLoader, undealt
from elasticjob.training.data.order import Order
from elasticjob.training.data.sources import Source
from elasticjob.training.session import Adapter, Callbacks, Session, Tree, hold_size_without_library, warn
from elasticjob.upstream import pytorch
from elasticjob.upstream.support import Unsupported

# Code that only passes a collective on, and code whose collectives are known to leave the result alone.
_PASSING_ON = (
    *("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.distributed.nn", "torch.autograd"),
    *("torch.utils", "torch._", "accelerate", "contextlib", "lightning_utilities", "elasticjob.upstream.patches"),
    *("lightning.fabric.utilities", "lightning_fabric.utilities", "typing_extensions", "warnings"),
    *(f"{package}.{part}" for package in ("lightning.pytorch", "pytorch_lightning") for part in ("strat", "core.mod")),
)
_HARMLESS = (
    *("elasticjob", "torch.distributed", "torch.nn.parallel", "deepspeed", "torchmetrics", "transformers.trainer"),
    *("lightning", "pytorch_lightning"),
    *(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "grpo", "rloo", "reward")),
)


_starting_ranks: list[int] = []  # of the script's first training, and so of its later ones


class Settings(NamedTuple):
    global_batch: int | None  # None keeps the one that the script has at the starting size
    pods: int | None  # the starting size. None stands for that of the first round
    folder: str | os.PathLike[str] | None
    save_every: int | None = 100
    keep: int = 3
    is_default: bool = False  # nobody has asked for the library, so it must not fail the job or change its result


class FrameworkAdapter(Adapter):
    session: Session  # of the latest training
    layout: Layout

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.take_up({})

    def install(self) -> None:
        raise NotImplementedError

    def is_alone(self, world_size: int, fix: str) -> bool:
        """By default, a Trainer is left so: the script may use it on one rank only."""
        is_alone = int(os.environ.get("WORLD_SIZE", world_size)) != world_size
        if is_alone and not self.settings.is_default:
            raise RuntimeError(f"each of the job's {os.environ['WORLD_SIZE']} processes would train alone: {fix}")
        return is_alone

    # What a mark holds of the data and the size

    def take_up(self, saved: Tree) -> None:
        """Begins a training. `saved` is what `dealing_state` returned, if anything."""
        self.saved, self.callbacks = saved, Callbacks(saved.get("callbacks", {}))
        self.saved_layout = Layout(*saved["layout"]) if "layout" in saved else None
        # A new job has its own starting size.
        own = saved if saved.get("job") == os.environ.get(variable("run_id"), "") else {}
        self._earlier_layout = self.saved_layout if own else None
        self.order: Order | None = None
        self.dealt: DealtLoader | None = None
        self.record: Tree = saved.get("order", {})
        self._hold, self._held = Hold(), Hold()
        self._schedule: Tree | None = own.get("schedule")
        self._mixes_ranks: str = own.get("mixes_ranks", "")
        self._has_updated, self.is_resuming = False, bool(saved)

    def dealing_state(self) -> Tree:
        own: Tree = {"layout": list(self.layout), "order": self.record, "schedule": self._schedule}
        own["job"] = os.environ.get(variable("run_id"), "")
        return {**own, "mixes_ranks": self._mixes_ranks, "callbacks": self.callbacks.state()}

    # The data

    def choose_layout(self, own: Layout) -> Layout:
        pods = self.settings.pods
        first_ranks = pods * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if pods else self.starting_ranks()
        return dealing.choose_layout(own, self._earlier_layout, self.settings.global_batch, first_ranks)

    def leave_undealt(self, own: Layout, why: str) -> None:
        """The script's own settings stay, and so does the size."""
        self.layout = own._replace(ranks=self.starting_ranks())
        self.fix_size(why)

    def own_loader(self, loader: Any, source: Source, is_framework: Callable[[], bool]) -> Any:
        self.order, self.dealt = Order(source, self.layout.ranks, self.session.group, is_dealt=False), None
        self.order.is_closed = self.is_resuming
        return undealt(loader, self.order, is_framework)

    def deal(
        self,
        loader: Any,
        source: Source,
        own: Layout,
        turns: int,
        may_split: bool,
        is_framework: Callable[[], bool],
        together: int,
    ) -> Any:
        """Up to `turns` can be dealt together, and at this size `together` are.

        `may_split` says that the samples of a micro-batch are known to be independent.
        """
        layout, group = self.layout, self.session.group
        is_declared = bool(self.settings.global_batch) or own.batch != layout.batch
        has_batch_norm = any("BatchNorm" in type(each).__name__ for each in self.model().modules())
        can_split = source.is_even and bool(layout.batch)
        may_split = can_split and (is_declared or (may_split and not has_batch_norm))
        smallest, whole = 1 + has_batch_norm, layout.ranks * turns
        most = dealing.most_parts(layout.batch, smallest) if may_split else 1
        why = f"The micro-batches of a step are enough for only {count(whole * most, 'rank')}"
        if can_split and not may_split:
            why += ". ElasticJob splits them only if it knows that their samples are independent. If they are, set "
            why += f"resize.attach.globalBatch to {layout.global_batch}"
        self.limit_size(Hold(1, whole * most, why))
        if layout == own:
            return self.own_loader(loader, source, is_framework)
        parts = dealing.parts_for(layout.ranks * together, layout.batch, most, group.world_size)
        self.order = Order(source, layout.ranks, group, is_dealt=True)
        self.order.is_closed = self.is_resuming
        deal = Deal(group.rank, group.world_size, together, parts, smallest)
        self.dealt = DealtLoader(loader, source, self.order.turns, deal, is_framework)
        return self.dealt

    def model(self) -> torch.nn.Module:
        raise NotImplementedError

    def _resume_order(self, done: int, is_over: bool) -> None:
        """Goes on after so many turns of an epoch."""
        order, group, self.is_resuming = self.order, self.session.group, False
        if order is None:
            return
        is_same_layout = self.saved_layout == self.layout
        is_same = not group.is_true_on_any(not order.resume(self.record if is_same_layout else {}, done, is_over))
        self.record = order.record(done)
        if not is_same and order.is_dealt and group.world_size != self.layout.ranks:
            self.fix_size("The script's sampler gives other batches at another world size, or at each start")
        elif not is_same and group.rank == 0:
            what = "The loader gives other batches than before the restart, so this epoch may repeat or miss samples"
            warn(Reason.DATA_NOT_RESUMABLE, f"{what}. Give it a seed, and draw each epoch's order from that")

    # The size

    def limit_size(self, hold: Hold) -> None:
        self._hold = self._hold if self._hold.is_final else hold

    def fix_size(self, why: str) -> None:
        self.limit_size(Hold.at(self.layout_ranks(), why))

    def starting_ranks(self) -> int:
        """As far as this job's earlier rounds and trainings show it."""
        earlier = [self._earlier_layout.ranks] if self._earlier_layout else _starting_ranks
        return earlier[0] if earlier else self.session.group.world_size

    def layout_ranks(self) -> int:
        return self.layout.ranks if hasattr(self, "layout") else self.starting_ranks()

    def check_size(self) -> None:
        """It does not return if the training would not stay the same at this size."""
        if self._mixes_ranks:
            self.fix_size(self._mixes_ranks)
        if self._hold != self._held:
            self._held = self._hold
            self.session.hold_size(self._hold)

    def check_start(self, done: int, is_over: bool, last_step: float, is_finished: bool) -> None:
        """Once the state is loaded: goes to its place in the data, unless this size would change the training."""
        if not (self.settings.global_batch or _starting_ranks):
            _starting_ranks.append(self.layout.ranks)
        if is_finished and not self._hold.is_final:  # the script's next training may need another limit
            self._hold = Hold()
        self.check_size()
        self._resume_order(done, is_over)
        self.check_size()
        self._schedule = self.session.keep_schedule(
            self._schedule, last_step=int(last_step) if last_step < 2**31 else 0
        )

    def before_update(self, optimizer: object) -> None:
        dealt, order, group = self.dealt, self.order, self.session.group
        if dealt and order and len({digest for (digest,) in group.gather(order.digest(dealt.last_batch))}) > 1:
            self.fix_size("The ranks get different batches from the script's loader, so its order cannot be dealt")
        self._has_updated = True
        self.check_size()
        self.session.before_update(optimizer)

    def on_mixing_ranks(self, why: str) -> None:
        self._mixes_ranks = self._mixes_ranks or why
        self.check_size()

    @contextlib.contextmanager
    def watching_collectives(self, what: str) -> Iterator[None]:
        """A result that combines the ranks' batches, as a contrastive loss does, depends on how many there are."""

        def note(caller: FrameType) -> None:
            # A GPU's backward pass has a thread with no such frame. Its forward pass has been seen.
            frame = next((each for each in callers(caller) if not module_of(each).startswith(_PASSING_ON)), None)
            if frame and not (self._mixes_ranks or module_of(frame).startswith(_HARMLESS)):
                place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"  # noqa: PTH119
                self.on_mixing_ranks(
                    f"The {what} exchanges data between the ranks at {place}, so it depends on their number"
                )

        with pytorch.before_each_collective(note):
            yield

    def watching_first_step(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._has_updated else self.watching_collectives("training step")


def is_called_by(package: str) -> bool:
    """Whether the code that iterates a loader is from a module with that in its name."""
    modules = map(module_of, callers(sys._getframe()))
    return package in next(name for name in modules if not name.startswith(("elasticjob.", "torch.")))


def attach(kind: type[FrameworkAdapter], trainer: Any, settings: Settings) -> None:
    if earlier := vars(trainer).get("elasticjob_adapter"):  # from the manifest
        earlier.settings = settings
        return
    adapter = kind(trainer, settings)
    try:
        adapter.check()
    except Unsupported as error:
        hold_size_without_library(f"The Trainer runs without ElasticJob's library, because {error}")
    else:
        trainer.elasticjob_adapter = adapter
        adapter.install()
