"""World size against time, with the pauses marked."""

from datetime import datetime

from rich.text import Text

from elasticjob_api.status import HistoryEntry
from kubectl_elasticjob.views import formatting

HEIGHT = 6  # with the axis and its legend
_ROWS = 4
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_TRAINING, _PAUSED = "blue", "yellow"


def chart(rounds: list[HistoryEntry], end: datetime, width: int) -> list[Text]:
    tallest = max(1, *(entry.world_size for entry in rounds))
    margin = len(str(tallest))
    starts = [entry.time.timestamp() for entry in rounds]
    span = max(1.0, max(end.timestamp(), starts[-1] + 1) - starts[0])
    columns = _columns(rounds, [(start - starts[0]) / span for start in starts], span, max(1, width - margin - 2))
    lines = []
    for row in reversed(range(_ROWS)):
        line = Text.assemble((f"{tallest if row == _ROWS - 1 else '':>{margin}} │", "dim"), no_wrap=True)
        for size, colour in columns:
            fill = min(8, max(0, max(1, round(8 * _ROWS * size / tallest)) - 8 * row))
            # The background closes the gaps that some fonts leave between blocks.
            line.append(_EIGHTHS[fill], f"{colour} on {colour}" if fill == 8 else colour)
        lines.append(line)
    axis = Text(f"{0:>{margin}} └{'─' * len(columns)}", "dim", no_wrap=True)
    legend = Text.assemble(
        (f"{'':{margin + 2}}world size over {formatting.duration(span)}   ", "dim"),
        *[("■", _TRAINING), (" training  ", "dim"), ("■", _PAUSED), (" paused", "dim")],
        no_wrap=True,
    )
    return [*lines, axis, legend]


def _columns(rounds: list[HistoryEntry], starts: list[float], span: float, width: int) -> list[tuple[int, str]]:
    """Each pause takes at least one column, however short it was."""
    columns: list[tuple[int, str]] = []
    for entry, until in zip(rounds, [*starts[1:], 1.0], strict=True):
        room = max(1, round(until * width) - len(columns))
        paused = entry.pause_milliseconds
        marked = min(room, max(1, round(paused / 1000 / span * width))) if paused else 0
        columns += [(entry.world_size, _PAUSED)] * marked + [(entry.world_size, _TRAINING)] * (room - marked)
    return columns[-width:]
