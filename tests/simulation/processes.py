"""A model of a pod's training processes and fork server, under each strategy. It draws no random numbers."""

import math

from elasticjob.protocol.messages import IN_PLACE, RESTART, WARM_RESTART, Import, Imports, Phase, Resumed

_START_SECONDS = {RESTART: 1.5, WARM_RESTART: 0.5, IN_PLACE: 0}
_WARMING_SECONDS = 1.5


class Processes:
    def __init__(self, world, worker):
        self._world, self._worker = world, worker
        self.state_of = None  # the round whose state they hold in place; 0 ahead of their first; None if they hold none
        self._last_round = 0
        self._started_at = math.inf
        self._has_stepped = False
        self._imports = Imports() if world.strategy in ("WarmRestart", "InPlace") else None
        self._warm_at = math.inf
        self._why_cold = ""

    @property
    def have_started(self):
        return self._world.now >= self._started_at

    @property
    def _is_warming(self):
        return self._imports is not None and not self._why_cold and self._world.now < self._warm_at

    def follow(self, orders):
        """Returns the fields of the agent's state that follow from them."""
        is_waiting, learns = self._worker.state.phase is Phase.WAITING, self._world.strategy == "Auto"
        self._why_cold = self._why_cold or orders.why_cold
        self._imports = self._imports or orders.imports
        if self._imports:
            self._warm_at = min(self._warm_at, self._world.now + _WARMING_SECONDS)
        if is_waiting and self.state_of is not None and 0 < self._last_round < orders.keep_from:
            self.stop()
        if is_waiting and self.state_of is None and orders.prepare and not (orders.assignment or self._is_warming):
            self.state_of = self._last_round = 0
        is_new = self._worker.state.assignment is None
        return {
            **({"master_port": int(not self._is_warming)} if is_new else {}),
            "in_place": self.state_of is not None,
            "standing_by": self.state_of is not None and is_waiting,
            "resumed": Resumed.STEP if self._has_stepped else Resumed.NOT_YET,
            "warming": self._is_warming,
            "imports": self._imports if learns and not is_new else None,
            "wants_imports": learns and not (self._imports or self._why_cold),
            "why_cold": self._why_cold,
        }

    def can_enter(self, assignment):
        return self.state_of is not None or assignment.cold or not self._is_warming

    def enter(self, assignment):
        is_warm = self._imports and not (assignment.cold or self._why_cold)
        start = IN_PLACE if self.state_of is not None else WARM_RESTART if is_warm else RESTART
        self._started_at, self._last_round = self._world.now + _START_SECONDS[start], assignment.round
        self._has_stepped = False
        return {"start": start, "resumed": Resumed.NOT_YET}

    def take_first_step(self, round_number):
        self._has_stepped = True
        self.state_of = round_number if self._world.in_place else None
        if self._world.strategy == "Auto":
            self._imports = Imports([Import("torch")])

    def leave_round(self):
        if self._last_round < self._worker.orders.keep_from:
            self.stop()

    def stop(self):
        self.state_of = None
