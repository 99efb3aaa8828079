"""One job that trains under random faults. Some strike while it is still recovering from the last."""

import collections
import contextlib
import dataclasses
import itertools
import sys
import time
import traceback

from tests.soak import evidence
from tests.soak.faults import Missed
from tests.soak.workloads import Ending
from tests.support.waiting import wait_for

MAX_WEIGHT_ERROR = 1e-7
LONG_PAUSE_SECONDS = 15
_FIRST_START_SECONDS = 300  # all jobs import their libraries at once


@dataclasses.dataclass
class Result:
    faults: int = 0
    missed: int = 0  # faults whose moment did not come
    hangs: int = 0
    has_failed: bool = False
    overlapping_worlds: int = 0
    kills: int = 0
    restarts: int = 0
    ending: Ending = dataclasses.field(default_factory=Ending)
    starts: dict = dataclasses.field(default_factory=dict)  # each round's strategy
    pauses: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    findings: list = dataclasses.field(default_factory=list)  # a summary of each long pause, hang or wrong end

    @property
    def has_passed(self):
        is_sound = not (self.hangs or self.has_failed or self.overlapping_worlds) and self.restarts <= self.kills
        return is_sound and self.ending.weight_error < MAX_WEIGHT_ERROR and not self.ending.missing


def job_settings(workload, faults):
    return {
        "replicas": 3,
        "minReplicas": 2,
        "rendezvous": {"heartbeatTimeoutSeconds": faults.heartbeat_timeout},
        # The quick refill keeps the back-off short, so that the pauses show the recovery itself.
        "failurePolicy": {"maxRestarts": 1000, "resetAfterSeconds": 2},
        **workload.settings(),
    }


def _settle(job, seconds):
    """Until the script trains at full size, on the very pods that status names."""

    def settled():
        with contextlib.suppress(TimeoutError):
            training = job.trains(job.get()["spec"]["replicas"], steps=3, seconds=3)
            return training == [member["pod"] for member in job.rendezvous["members"]]
        return False

    wait_for(settled, "the job to settle", seconds)


def _overlapping_worlds(job):
    """A member that is frozen just after a step logs it late, so only steps that every rank has logged count."""
    by_step = collections.defaultdict(list)
    for line in job.lines("step"):
        by_step[line["group"], line["step"]].append(line)
    # A port may come again, so a world is known by its processes too.
    whole = sorted(
        (lines[0]["time"], (group, *sorted(line["pid"] for line in lines)))
        for (group, _), lines in by_step.items()
        if len(lines) == lines[0]["world"]
    )
    runs = [world for world, _ in itertools.groupby(world for _, world in whole)]
    return len(runs) - len(set(runs))


class Soak:
    def __init__(self, job, workload, faults, chance):
        self._job, self._workload, self._faults, self._chance = job, workload, faults, chance
        self._result = Result()
        self._struck = []  # times and kinds
        self._settled_at, self._settled_round = time.time(), 0

    def run(self, plan):
        """A hang or a failure ends only this job's run."""
        try:
            _settle(self._job, _FIRST_START_SECONDS)
            self._note_settled()
            for left, kind in zip(reversed(range(len(plan))), plan, strict=True):
                self._strike(kind)
                if left and self._chance.random() < 0.25:
                    time.sleep(self._chance.uniform(0, 3))
                else:
                    self._recover()
            self._check_end()
        except TimeoutError as error:
            self._result.hangs += 1
            evidence.ask_for_stacks(self._job)
            self._keep(f"HANG after fault {self._result.faults}: {error}", self._job.report())
        except Exception as error:
            self._result.has_failed = True
            self._keep(f"FAILED after fault {self._result.faults}: {error}", traceback.format_exc(), self._job.report())
        self._count_restarts()
        return self._result

    def _count_restarts(self):
        self._result.restarts = sum(event["message"].startswith("Restart ") for event in self._job.events())

    def _strike(self, kind):
        self._struck.append((time.time(), kind))
        try:
            getattr(self._faults, kind)()
        except Missed:
            self._result.missed += 1
            self._struck[-1] = self._struck[-1][0], f"{kind} (missed)"
        else:
            self._result.faults += 1
            self._result.kills += kind in ("kill_pod", "kill_process", "cut_link") or kind.startswith("kill_at_")

    def _recover(self):
        job, result = self._job, self._result
        _settle(job, self._faults.hang_seconds)
        kinds = [kind for at, kind in self._struck if at >= self._settled_at]
        pause = job.longest_gap(self._settled_at)
        result.pauses[kinds[0] if len(kinds) == 1 else "several at once"].append(pause)
        result.starts |= {entry["round"]: entry.get("strategy") for entry in job.status["history"]}
        print(f"{job.name} {result.faults:3} {' + '.join(kinds)}: paused {pause:.1f} s", file=sys.stderr)
        if pause > LONG_PAUSE_SECONDS:
            self._keep(f"PAUSE of {pause:.1f} s after fault {result.faults}")
        self._note_settled()

    def _note_settled(self):
        self._settled_at, self._settled_round = time.time(), self._job.rendezvous["round"]

    def _check_end(self):
        job, result = self._job, self._result
        self._count_restarts()
        result.overlapping_worlds = _overlapping_worlds(job)
        result.ending = ending = self._workload.end(job)
        if not result.has_passed:
            self._settled_at = self._settled_round = 0  # any fault may have been the cause
            counts = f"{result.overlapping_worlds} overlapping worlds, {result.restarts} restarts for {result.kills}"
            self._keep(f"WRONG end: weights off by {ending.weight_error:.0e}, missing {ending.missing}, {counts} kills")

    def _keep(self, headline, *details):
        summary = evidence.keep(self._job, headline, self._struck, self._settled_at, self._settled_round)
        self._result.findings.append(summary)
        print(summary, *details, sep="\n", file=sys.stderr, flush=True)
