"""Reads and writes the state that PyTorch's stock c10d handler keeps in the store: a pickle, in base64."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import io
import pickle
import pickletools
import re
from typing import Any, NamedTuple

from elasticjob.upstream import torchrun

MAX_STATE_BYTES = 4 << 20
# The opcodes that pickle.dumps writes for this state. Others could make the unpickler allocate any amount of memory.
_OPCODES = re.compile(
    r"PROTO|FRAME|STOP|MARK|MEMOIZE|(LONG_)?BINGET|STACK_GLOBAL|NEW(OBJ|TRUE|FALSE)|BUILD|REDUCE|NONE|BININT[12]?"
    r"|(SHORT_)?BINUNICODE|SHORT_BINBYTES|EMPTY_(TUPLE|DICT|SET)|TUPLE[123]|SETITEMS?|ADDITEMS"
)
_MAX_TUPLE_DEPTH = 4


class UnreadableState(ValueError):
    pass


class Node(NamedTuple):
    address: str
    pid: int
    local_id: int


@dataclasses.dataclass(frozen=True)
class StockState:
    round: int = 0
    complete: bool = False
    closed: bool = False
    deadline: datetime.datetime | None = None
    participants: tuple[Node, ...] = ()  # in rank order
    wait_list: frozenset[Node] = frozenset()
    redundancy_list: frozenset[Node] = frozenset()
    heartbeats: dict[Node, datetime.datetime] = dataclasses.field(default_factory=dict)


class _Unpickler(pickle.Unpickler):
    """Builds plain records in place of torch's two classes. It refuses every other class except dates and times."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "datetime" and name in ("datetime", "timezone", "timedelta"):
            return getattr(datetime, name)
        classes = (torchrun.STOCK_STATE_CLASS, torchrun.STOCK_NODE_CLASS)
        if module == torchrun.STOCK_STATE_MODULE and name in classes:
            return type(name, (), {})  # a new class each time, since a pickle can set a class's attributes
        raise UnreadableState(f"{module}.{name} is not allowed in the rendezvous state")


def decode(stored: bytes) -> StockState:
    if len(stored) > MAX_STATE_BYTES:
        raise UnreadableState(f"the rendezvous state is larger than {MAX_STATE_BYTES} bytes")
    try:
        data = base64.b64decode(stored, validate=True)
        _check_opcodes(data)
        return _convert(vars(_Unpickler(io.BytesIO(data)).load()))
    except UnreadableState:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UnreadableState(f"the rendezvous state is damaged ({type(error).__name__})") from error


def _check_opcodes(data: bytes) -> None:
    """Hashing tuples that nest deeply or share parts would overflow the C stack, or never end."""
    depths: list[int] = []  # of the tuples on the unpickler's stack; -1 is a mark
    memo: list[int] = []
    for opcode, argument, _ in pickletools.genops(data):
        if not _OPCODES.fullmatch(opcode.name):
            raise UnreadableState(f"{opcode.name} is not allowed in the rendezvous state")
        if opcode.name == "MEMOIZE":
            memo.append(depths[-1])
        elif opcode.name.endswith("BINGET"):
            depths.append(memo[int(argument or 0)])
        elif opcode.name == "MARK":
            depths.append(-1)
        elif pickletools.markobject in opcode.stack_before:
            while depths.pop() != -1:
                pass
        else:
            operands = [depths.pop() for _ in opcode.stack_before]
            depth = 1 + max(operands) if opcode.name.startswith("TUPLE") else max(operands[-1:], default=0)
            if depth > _MAX_TUPLE_DEPTH:
                raise UnreadableState("the rendezvous state nests too deeply")
            depths.extend(depth for _ in opcode.stack_after)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise UnreadableState(f"the rendezvous state holds a {type(value).__name__} in place of a {kind.__name__}")
    return value


def _node(record: Any) -> Node:
    return Node(_typed(record.addr, str), _typed(record.pid, int), _typed(record.local_id, int))


def _convert(fields: dict[str, Any]) -> StockState:
    ranks = {_node(record): _typed(rank, int) for record, rank in fields["participants"].items()}
    return StockState(
        round=_typed(fields["round"], int),
        complete=_typed(fields["complete"], bool),
        closed=_typed(fields["closed"], bool),
        deadline=fields["deadline"] and _typed(fields["deadline"], datetime.datetime),
        participants=tuple(sorted(ranks, key=ranks.__getitem__)),
        wait_list=frozenset(map(_node, fields["wait_list"])),
        redundancy_list=frozenset(map(_node, fields.get("redundancy_list", ()))),
        heartbeats={_node(record): _typed(at, datetime.datetime) for record, at in fields["last_heartbeats"].items()},
    )


def encode(state: StockState) -> bytes:
    def node(ours: Node) -> object:
        return torchrun.stock_node(*ours)

    fields: dict[str, object] = {
        "round": state.round,
        "complete": state.complete,
        "closed": state.closed,
        "deadline": state.deadline,
        "participants": {node(member): rank for rank, member in enumerate(state.participants)},
        "wait_list": set(map(node, state.wait_list)),
        "redundancy_list": set(map(node, state.redundancy_list)),
        "last_heartbeats": {node(member): at for member, at in state.heartbeats.items()},
    }
    return base64.b64encode(pickle.dumps(torchrun.stock_state(fields), protocol=4))
