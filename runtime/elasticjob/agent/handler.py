"""Our RendezvousHandler: it gets each round from the coordinator, and runs the pod's processes through it."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousHandler, RendezvousTimeoutError

from elasticjob.agent.group import Group
from elasticjob.agent.link import Link
from elasticjob.agent.log import say
from elasticjob.agent.network import Reachability, bound_socket
from elasticjob.protocol import VERSION, AgentState, Exit, GiveUp, Hello, Note, Phase, Resumed, Seat
from elasticjob.settings import CONTROL_PORT, WorkerSettings
from elasticjob.text import count, last_lines
from elasticjob.torch_internals import TorchAgent
from elasticjob.warm.client import ForkServer

BACKEND = "elasticjob"
_POLL_SECONDS = 0.1
_UNORDERED_STOP_SECONDS = 5.0  # after a failure, when no coordinator says to stop
_RELEASE_SECONDS = 1.0  # for processes to leave their group, even with no drainSeconds left
_NOTES_KEPT = 8
_NEW_ROUND = {
    name: getattr(AgentState("", 0), name)
    for name in ("failure", "stacks", "unreachable", "trained", "resumed", "holds_work", "paused")
}
_NO_LIBRARY = Note(
    "NotInPlace",
    "The script trains without elasticjob.Run, which InPlace needs, so it restarts at each resize as with WarmRestart",
)


class ManagedHandler(RendezvousHandler):
    def __init__(self, settings: WorkerSettings, procs: int, join_timeout: float) -> None:
        self._settings = settings
        self._join_timeout = join_timeout
        self._signal: signal.Signals | None = None
        self._leave_by = math.inf
        self._agent: TorchAgent
        self._forks: ForkServer | None = None
        self._group: Group | None = None
        self._notes: list[Note] = []
        self._could_not_prepare = False
        self._woken = threading.Event()
        self._reachability = Reachability(settings.address, self._woken.set)
        self._link = Link(
            (settings.coordinator_host, CONTROL_PORT),
            Hello(VERSION, settings.token, settings.pod),
            AgentState(settings.address, procs, contact_port=self._reachability.port),
            self._woken.set,
        )

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._settings.run_id

    def is_closed(self) -> bool:
        return self._link.orders.exit in (Exit.SUCCEEDED, Exit.CLOSED)

    def set_closed(self) -> None:
        """Only the job's end closes a managed rendezvous."""

    def shutdown(self) -> bool:
        """Torch calls this on nearly every exit, to close the rendezvous for everybody. `run` says goodbye instead."""
        return True

    def num_nodes_waiting(self) -> int:
        """1 when this pod's round is over, for whatever reason."""
        seat = self._link.state.seat
        return int(seat is not None and self._link.orders.ended >= seat.round)

    def next_rendezvous(self) -> Any:
        """Waits for a Seat."""
        deadline = time.monotonic() + self._join_timeout
        note = ""
        with bound_socket(self._settings.address) as holder:
            while True:
                orders, state = self._link.orders, self._link.state
                ended = max(orders.ended, state.ended, state.seat.round if state.seat else 0)
                self._exit_if_told()
                warming = self._forks is not None and self._forks.is_warming and state.seat is None
                if not warming:
                    self._stand_by(ended)
                port = 0 if warming else holder.getsockname()[1]
                self._link.report(phase=Phase.WAITING, ended=ended, master_port=port, **self._lasting_news())
                if orders.seat and orders.seat.round > ended:
                    return orders.seat
                if orders.note and orders.note != note:
                    note = orders.note
                    say(f"waiting: {note}")
                if time.monotonic() > deadline:
                    raise RendezvousTimeoutError(f"no round took this pod within join_timeout={self._join_timeout:g}")
                self._sleep()

    def on_signal(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number)

    def run(self, agent: TorchAgent) -> None:
        """Takes part in rounds until the job has succeeded."""
        self._agent = agent
        try:
            if self._settings.strategy != "Restart":
                preload = list(filter(None, self._settings.preload.split(",")))
                self._forks = ForkServer(agent.command(), agent.environment(), preload, self._tell, self._woken.set)
            while not self._train(self.next_rendezvous()):
                pass
        except RendezvousClosedError:
            raise
        except Exception as error:
            reason = "JoinTimeout" if isinstance(error, RendezvousTimeoutError) else "AgentError"
            message = last_lines(f"{type(error).__name__}: {error}")
            self._link.report(gave_up=GiveUp(self._settings.pod, reason, message))
            raise
        finally:
            self._leave()

    def _start(self, seat: Seat) -> Group:
        self._group = Group(self._agent, seat, self._forks, self._settings.checkpoint_dir, self._woken.set)
        return self._group

    def _stand_by(self, ended: int) -> None:
        """Between rounds, looks after processes that will enter the next one in place."""
        orders, group = self._link.orders, self._group
        if group and (0 < group.round < orders.keep_from or group.has_lost_a_process() or self._must_start_cold(group)):
            # What goes wrong ahead of a round is nobody's fault yet. If it recurs in the round, it is counted there.
            self._could_not_prepare = group.round == 0 and group.has_lost_a_process()
            self._stop(group, orders.grace_seconds)
        elif group:
            group.tell(ended=ended, save=orders.save)
        if self._group is None and orders.prepare and not orders.seat and not self._could_not_prepare:
            procs = self._link.state.procs
            # No rank is known yet. These are not 0, so that the script does not take itself for the first.
            self._start(Seat(0, 1, 2, procs, 2 * procs, self._settings.address, 0))

    def _train(self, seat: Seat) -> bool:
        """One round. True if it was the job's last."""
        say(f"round {seat.round}: rank {seat.first_rank} of {seat.world_size}, in {count(seat.pods, 'pod')}")
        if self._group:
            self._group.take(seat)
        self._link.idle_seconds, self._could_not_prepare = 0.0, False
        self._link.report(phase=Phase.RUNNING, seat=seat, standing_by=False, **_NEW_ROUND)
        group = self._group or self._start(seat)
        while not self.num_nodes_waiting() and not self._must_start_cold(group):
            if self._link.orders.exit is Exit.SUCCEEDED:
                return True
            if not self._drains_before_leaving(group):
                self._exit_if_told()
            self._watch(group, seat)
            failure = self._link.state.failure
            if failure and time.monotonic() > failure.at + _UNORDERED_STOP_SECONDS:
                break
            self._sleep()
        self._exit_if_told()
        self._end_round(group, seat)
        self._link.report(failure=group.first_failure(), resumed=group.resumed())
        return False

    def _watch(self, group: Group, seat: Seat) -> None:
        orders, leaving = self._link.orders, self._is_asked_to_leave()
        if orders.drain or leaving:
            group.drain()
        if group.finished():
            self._link.report(phase=Phase.FINISHED, trained=group.trained(), **self._lasting_news())
        if self._settings.strategy == "InPlace" and group.resumed() is Resumed.STEP and not group.uses_library():
            self._tell(_NO_LIBRARY)
        self._link.report(
            failure=group.first_failure(),
            unreachable=self._reachability.unreachable(seat.round, orders.contacts),
            resumed=group.resumed(),
            holds_work=group.holds_work(),
            wants_drain=leaving,
            paused=group.is_paused(),
            **self._lasting_news(),
        )
        self._link.idle_seconds = group.idle_seconds() if orders.watch_progress else 0.0
        if orders.send_stacks and self._link.state.stacks is None:
            self._link.report(stacks=group.stacks())

    def _lasting_news(self) -> dict[str, Any]:
        group = self._group
        return {
            "in_place": group is not None and group.is_in_place(),
            "standing_by": group.is_standing_by() if group else self._could_not_prepare,
            "last_save": (group and group.last_save()) or self._link.state.last_save,
            "notes": list(dict.fromkeys([*self._notes, *(group.notes() if group else [])]))[-_NOTES_KEPT:],
        }

    def _tell(self, note: Note) -> None:
        if note not in self._notes:
            self._notes.append(note)
            say(note.message)

    def _must_start_cold(self, group: Group) -> bool:
        if (why := group.why_not_warm()) and self._forks:
            self._forks.give_up(why)
        return bool(why)

    def _end_round(self, group: Group, seat: Seat) -> None:
        """Keeps the processes if they can leave their process group, and stops them otherwise."""
        orders = self._link.orders
        deadline = time.monotonic() + orders.drain_seconds
        if seat.round >= orders.keep_from and group.is_in_place():
            group.tell(ended=seat.round)
            patience = max(deadline, time.monotonic() + _RELEASE_SECONDS)
            self._wait_while(lambda: group.is_in_place() and not group.is_standing_by(), patience)
            if group.is_standing_by():
                return
        self._stop(group, orders.grace_seconds if self.num_nodes_waiting() else _UNORDERED_STOP_SECONDS, deadline)

    def _stop(self, group: Group, grace_seconds: float, deadline: float | None = None) -> None:
        deadline = deadline or time.monotonic() + self._link.orders.drain_seconds
        if group.is_saving() and time.monotonic() < deadline:
            group.tell(ended=group.round, save=True)  # for a save that was put off until after the swap
            self._wait_while(group.is_saving, deadline)
        if group.why_not_warm():  # its peers hear of the round's end from the coordinator before they miss it
            self._link.report(ended=group.round)
        group.stop(grace_seconds, self._signal or signal.SIGTERM)
        self._link.report(**self._lasting_news())
        self._group = None

    def _is_asked_to_leave(self) -> bool:
        """The second case covers a shell that keeps the kubelet's SIGTERM to itself."""
        orders = self._link.orders
        asked = self._signal is not None or orders.exit is Exit.DISMISSED
        if asked and self._leave_by == math.inf:
            self._leave_by = time.monotonic() + min(orders.drain_seconds, float(self._settings.grace_seconds))
        return asked

    def _drains_before_leaving(self, group: Group) -> bool:
        """It stays until the coordinator ends the round, since the others may need it to finish their save."""
        in_time = self._is_asked_to_leave() and time.monotonic() < self._leave_by
        return in_time and group.can_drain() and (self._link.is_connected or group.holds_work())

    def _exit_if_told(self) -> None:
        if self._is_asked_to_leave():
            say("leaving: this pod was asked to stop")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))
        if self.is_closed():
            raise RendezvousClosedError(self._link.orders.note)

    def _leave(self) -> None:
        if group := self._group:
            self._link.report(phase=Phase.LEAVING)
            # A script that has not begun its loop has no handler worth waiting for.
            grace = float(self._settings.grace_seconds) if group.round else 0.0
            self._stop(group, grace, self._leave_by if self._is_asked_to_leave() else None)
        self._link.report(phase=Phase.LEFT)

    def _wait_while(self, condition: Callable[[], bool], deadline: float) -> None:
        while condition() and time.monotonic() < deadline:
            self._sleep()

    def _sleep(self) -> None:
        self._woken.wait(_POLL_SECONDS)
        self._woken.clear()
