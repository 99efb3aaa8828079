"""Events, and the sentences that more than one phase uses."""

from dataclasses import dataclass

from elasticjob.protocol.frames import own_lines
from elasticjob.protocol.reasons import Reason, has_stacks
from elasticjob.protocol.text import headline, hint, printable, shorten
from elasticjob_api.status import LastFailure

_MAX_MESSAGE_BYTES = 1024  # what an Event's note holds


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


def one_message(text: str) -> str:
    return printable(shorten(text, _MAX_MESSAGE_BYTES))


def normal(reason: str, message: str) -> Event:
    return Event(str(reason), one_message(message))


def warning(reason: str, message: str) -> Event:
    return Event(str(reason), one_message(message), warning=True)


def last_line(text: str) -> str:
    return shorten(text.strip().rpartition("\n")[2].strip(), 400)


def sentences(*parts: str | None) -> str:
    *first, last = filter(None, parts)
    return " ".join([*(f"{part.rstrip('.')}." for part in first), last])


def with_advice(message: str, reason_name: str) -> str:
    reason = Reason.named(reason_name)
    return sentences(message, reason and reason.entry.advice)


def _own_line(traceback: str) -> str:
    lines = [f"{file.rpartition('/')[2]}:{line}" for file, line in own_lines(traceback)]
    return f", at {shorten(lines[-1], 100)}," if lines else ""


def describe_failure(failure: LastFailure) -> str:
    who = failure.pod if failure.rank is None else f"Rank {failure.rank} in {failure.pod}"
    if has_stacks(failure.reason, failure.message):
        first_line = shorten(failure.message.partition("\n")[0], 500)
        what = sentences(first_line, None if failure.rank is None else f"Rank {failure.rank} is in {failure.pod}")
    elif failure.signal:
        what = f"{who} was killed by {failure.signal}"
    elif failure.exit_code:
        error = headline(failure.message)
        what = f"{who}{_own_line(failure.message)} exited with code {failure.exit_code}" + f": {error}" * bool(error)
        what = what if failure.advice else sentences(what, hint(failure.message))
    else:
        what = f"{who}: {shorten(' '.join(failure.message.split()), 600)}"
    return sentences(what, failure.detail, failure.advice)
