"""How far the training has got: a bar, and a small curve of the loss or else of the rate."""

import contextlib
import math

from rich.text import Text

from elasticjob_api.training_status import ProgressStatus
from kubectl_elasticjob.terminal.output import one_line
from kubectl_elasticjob.views import formatting

_BAR_WIDTH = 30
_LEVELS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-=*#"


def lines(progress: ProgressStatus, width: int, ascii_only: bool) -> list[Text]:
    facts = one_line(formatting.progress(progress))
    shown = [Text.assemble(_bar(progress, width - facts.cell_len, ascii_only), facts)]
    if len(losses := _numbers(progress.recent_losses or "")) > 1:
        shown.append(_curve("loss", losses, ascii_only, from_zero=False))
    elif len(rates := _numbers(progress.recent_rates or "")) > 1:
        shown.append(_curve("steps/s", rates, ascii_only, from_zero=True))
    shown.append(one_line(formatting.time_spent(progress), "dim"))
    for line in shown:
        line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
    return shown


def _bar(progress: ProgressStatus, room: int, ascii_only: bool) -> Text:
    if not progress.last_step:
        return Text()
    share, width = min(1, progress.step / progress.last_step), max(10, min(_BAR_WIDTH, room - 7))
    full, empty = "#-" if ascii_only else "━─"  # they differ without colour too
    done = int(share * width)
    return Text.assemble((full * done, "green"), (empty * (width - done), "dim"), f" {int(100 * share)}%  ")


def _numbers(text: str) -> list[float]:
    values = []
    for word in text.split():
        with contextlib.suppress(ValueError):
            values.append(float(word))
    return values


def _curve(label: str, values: list[float], ascii_only: bool, from_zero: bool) -> Text:
    finite, levels = list(filter(math.isfinite, values)), _ASCII_LEVELS if ascii_only else _LEVELS
    low, high = 0 if from_zero else min(finite, default=0), max(finite, default=0)
    curve = Text()
    for value in values:
        if math.isfinite(share := (value - low) / (high - low or 1)):
            curve.append(levels[max(0, round(share * (len(levels) - 1)))], "cyan")
        else:
            curve.append("!", "red")
    return Text.assemble(curve, (f"  {label} from {values[0]:g} to {values[-1]:g}", "dim"))
