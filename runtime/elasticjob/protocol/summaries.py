"""What is seen of the training itself: each rank's summary, and what the coordinator makes of all of them."""

from dataclasses import dataclass, field
from typing import Optional

_RANKS_PER_SECOND = 2000  # what the coordinator can read with ease


def seconds_between_summaries(world_size: int) -> float:
    return max(1.0, world_size / _RANKS_PER_SECOND)


@dataclass(frozen=True)
class Schedule:
    """The settings that a resize or a checkpoint may change without a sign. 0 stands for unknown."""

    global_batch: int = 0
    last_step: int = 0
    learning_rate: float = 0.0  # as the script gave it to its optimizer
    loaded_rate: float = 0.0  # a checkpoint's, if that differs and is the one in use
    has_trainer: bool = False
    world_size: int = 0
    scheduler: str = ""  # its kind, and the whole numbers that it was made with
    epoch_length: int = 0  # in batches of one rank
    rate_follows_steps: bool = False  # in a loop that counts epochs
    step_samples: int = 0  # of an elasticjob.Sampler with micro-batches, under run.track
    range_end: int = 0  # of the outermost tracked loop
    is_kept: bool = False  # by the library, which says itself what has changed
    why_fixed: str = ""  # if nothing is known of what another world size would do


@dataclass(frozen=True)
class Hold:
    """The world sizes at which a training stays the same. By default, those are all."""

    least: int = 1
    most: int = 2**31 - 1
    why: str = ""  # what stops the others, and the fix
    divides: int = 0  # a size must divide this number
    is_final: bool = False  # no later round can lift it
    round: int = 0  # in which a process has found this
    serial: int = 0  # among the holds of that process

    @classmethod
    def at(cls, world_size: int, why: str, is_final: bool = True) -> "Hold":
        return cls(world_size, world_size, why, is_final=is_final)

    @property
    def age(self) -> tuple[int, int]:
        return self.round, self.serial

    def allows(self, world_size: int) -> bool:
        return self.least <= world_size <= self.most and not self.divides % world_size


@dataclass(frozen=True)
class Start:
    """Where a process got its state."""

    has_loaded: bool
    checksum: float = 0.0  # of its weights before its first step
    ignored: str = ""  # a checkpoint that it did not open
    copy: str = ""  # where that was set aside
    why_no_copy: str = ""


@dataclass(frozen=True)
class Meeting:
    """What a process has passed to init_process_group."""

    host: str
    port: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class Whereabouts:
    """Where a process is, until it trains."""

    line: str = ""
    downloads: bool = False
    meeting: Optional[Meeting] = None  # while it waits there


@dataclass(frozen=True)
class RankSummary:
    rank: int = 0
    step: int = 0
    is_numbered: bool = False  # or else its steps count from the start of its process
    taken: int = 0  # steps in this round
    step_seconds: float = 0.0
    loss: str = ""
    is_waiting: bool = False  # in a collective
    wait_share: Optional[float] = None  # of the time of its usual steps
    replicas: Optional[int] = None  # all ranks with the same number must have the same weights
    checksums: dict[str, float] = field(default_factory=dict)  # of its weights, by the steps taken
    gradients: list[float] = field(default_factory=list)  # checksums of those of its first steps
    bypasses_ddp: bool = False
    shares_weights: bool = False  # the script has changed them between two steps, where it also ran a collective
    is_alone: bool = False  # it has no process group
    non_finite: str = ""  # "weights" or "gradients"
    non_finite_since: int = 0
    stays_non_finite: bool = False  # for longer than a script takes to recover
    last_good: Optional[str] = ""  # a sentence about that checkpoint, from rank 0. None while it is being copied
    has_left_loops: bool = False  # all those in which it took its steps
    whereabouts: Optional[Whereabouts] = None
    schedule: Optional[Schedule] = None
    start: Optional[Start] = None  # from rank 0 alone
    has_loaded_optimizer: Optional[bool] = None  # before its first step; unknown under the library
    # The agent adds the rest. Each of the times counts more kinds of activity than the one before it.
    seconds_without_work: float = 0.0  # steps, collectives, busy Python code, and reads or writes of some size
    seconds_without_cpu: float = 0.0  # also C code and child processes, unless it waits in a collective
    seconds_without_output: float = 0.0  # also printing
    is_starting: bool = False


@dataclass(frozen=True)
class Summary:
    """An agent sends it beside its heartbeats."""

    round: int
    ranks: list[RankSummary]


@dataclass(frozen=True)
class Collective:
    """An entry of PyTorch's flight recorder."""

    group: str
    number: int
    kind: str
    sizes: str
    line: str
    is_finished: bool = True
    is_usual: bool = True  # the rank has run it before, with these sizes and after the same collective


@dataclass(frozen=True)
class SlowRank:
    rank: int
    pod: str
    percent: int  # of their time, for which the others wait


@dataclass(frozen=True)
class Progress:
    step: int
    last_step: int = 0
    steps_per_second: float = 0.0
    loss: str = ""
    seconds: dict[str, int] = field(default_factory=dict)  # since this coordinator began, by what they were spent on
