"""What agents, the coordinator and the operator say to each other.

Every message is a whole state, never a change: after a reconnection each side just sends its latest one again.
A job keeps its runtime through operator upgrades, so a new field needs a default, and unknown fields are ignored.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import Optional

VERSION = 1
DEFAULT_HEARTBEAT_TIMEOUT = 4.0


@dataclass(frozen=True)
class Hello:
    version: int
    token: str
    pod: str = ""  # empty for the operator


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Beat:
    idle_seconds: float = 0.0  # since any of the pod's processes made progress


# Between an agent and the coordinator


class Phase(str, Enum):
    WAITING = "Waiting"
    RUNNING = "Running"
    FINISHED = "Finished"
    LEAVING = "Leaving"  # its processes are still stopping
    LEFT = "Left"


class Exit(str, Enum):
    SUCCEEDED = "Succeeded"
    CLOSED = "Closed"
    DISMISSED = "Dismissed"


@dataclass(frozen=True)
class Seat:
    """One pod's place in one round: all that it needs to start its processes."""

    round: int
    index: int
    pods: int
    first_rank: int
    world_size: int
    master_address: str
    master_port: int


@dataclass(frozen=True)
class Failure:
    rank: int
    exit_code: int  # negative for a signal
    message: str
    at: float = 0.0  # on the sender's monotonic clock
    out_of_memory: bool = False


@dataclass(frozen=True)
class Stack:
    rank: int
    frames: list[str]  # the user's own, innermost first
    in_torch: bool = False


@dataclass(frozen=True)
class Contact:
    pod: str
    address: str
    port: int


@dataclass(frozen=True)
class GiveUp:
    pod: str
    reason: str
    message: str


@dataclass(frozen=True)
class AgentState:
    address: str
    procs: int
    phase: Phase = Phase.WAITING
    master_port: int = 0  # free, for rank 0's store
    contact_port: int = 0  # listening, for reachability checks
    ended: int = 0  # it will start no round up to this one
    clock: float = 0.0  # its monotonic clock when this was sent
    gave_up: Optional[GiveUp] = None
    seat: Optional[Seat] = None  # the last one it took; the fields below are about that round
    failure: Optional[Failure] = None
    stacks: Optional[list[Stack]] = None
    unreachable: list[str] = field(default_factory=list)
    trained: Optional[bool] = None


@dataclass(frozen=True)
class Orders:
    ended: int = 0  # rounds up to this one are over
    grace_seconds: float = 0.0  # for stopping their processes; none means SIGKILL
    seat: Optional[Seat] = None
    contacts: list[Contact] = field(default_factory=list)
    watch_progress: bool = False
    send_stacks: bool = False
    exit: Optional[Exit] = None
    note: str = ""  # why it waits or exits, for its log
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT


# Between the operator and the coordinator


class Standing(str, Enum):
    STARTING = "Starting"  # wanted, and worth waiting for
    STUCK = "Stuck"  # wanted, but not about to start
    LEAVING = "Leaving"  # no longer wanted, and may still be running
    GONE = "Gone"


@dataclass(frozen=True)
class PodInfo:
    standing: Standing
    address: str = ""
    started: bool = True  # as far as its kubelet has said
    inherited: bool = False  # it was running under an earlier coordinator


@dataclass(frozen=True)
class Member:
    pod: str
    procs: int


@dataclass(frozen=True)
class Intent:
    pods: dict[str, PodInfo]  # oldest first; a pod that is not listed is gone
    replicas: int
    minimum: int
    readmit: bool = True
    settle_seconds: float = 0.0
    cooldown_seconds: float = 0.0
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT
    hang_timeout: Optional[float] = None
    saved_round: int = 0  # with saved_members, what status holds: where a new coordinator starts from
    saved_members: list[Member] = field(default_factory=list)
    judged_round: int = 0  # faults up to this round are saved
    backoff_seconds: float = 0.0  # after the last of those
    reopen: int = 0  # the serial of a closure to undo
    succeeded: bool = False
    closed_note: str = ""  # set once the job has ended

    def wanted(self) -> list[str]:
        return [name for name, pod in self.pods.items() if pod.standing in (Standing.STARTING, Standing.STUCK)]

    def may_run(self, pod: str) -> bool:
        return pod in self.pods and self.pods[pod].standing is not Standing.GONE


@dataclass(frozen=True)
class Wait:
    reason: str
    message: str


@dataclass(frozen=True)
class RoundRecord:
    number: int
    time: float
    cause: str
    detail: str
    pods: int
    world_size: int


@dataclass(frozen=True)
class Fault:
    round: int
    pod: str
    failure: Failure
    hang: bool = False


@dataclass(frozen=True)
class Finish:
    first: str  # the pod whose report ended admissions
    trained_nothing: bool = False


@dataclass(frozen=True)
class Closure:
    serial: int
    leaver: str = ""  # a member that was being deleted at the time


@dataclass(frozen=True)
class View:
    handler: str = ""  # empty until the first worker arrives
    round: int = 0
    members: list[Member] = field(default_factory=list)
    running: bool = False
    history: list[RoundRecord] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    wait: Optional[Wait] = None
    last_rounds: dict[str, int] = field(default_factory=dict)  # for each pod heard from; 0 before its first
    abandoned: list[str] = field(default_factory=list)  # pods that will not train again
    faults: list[Fault] = field(default_factory=list)
    unreachable: dict[str, list[str]] = field(default_factory=dict)
    gave_up: Optional[GiveUp] = None
    finish: Optional[Finish] = None
    closure: Optional[Closure] = None
