"""The screen of `watch`, which fits the terminal at any number of pods."""

from dataclasses import dataclass
from datetime import datetime

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from elasticjob.protocol.text import count, name_some
from elasticjob_api.status import HistoryEntry
from kubectl_elasticjob.terminal import chart, progress
from kubectl_elasticjob.terminal.output import one_line, plain, style_of
from kubectl_elasticjob.views import formatting
from kubectl_elasticjob.views.overview import Overview, other_problem
from kubectl_elasticjob.views.pods import PodView, group_by_state

_LEAST_POD_ROWS = 6
_LEAST_ROUND_ROWS = 4
_LEAST_FOR_TABLES = 8
_WIDEST_CHART = 120
_WIDTH_FOR_STRATEGY = 64
_UNLIMITED = 100_000


@dataclass(frozen=True)
class Screen:
    view: Overview
    now: datetime
    height: int | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        view = self.view
        end = view.stop_time or self.now
        heading = [line for text in self._heading(end) for line in text.wrap(console, options.max_width)[:3]]
        if view.progress:
            heading += progress.lines(view.progress, min(options.max_width, _WIDEST_CHART), options.ascii_only)
        if self.height:
            heading = heading[: max(1, self.height - _LEAST_FOR_TABLES)]
        room = (self.height or _UNLIMITED) - len(heading) - 4  # each table has a gap and a header
        least = min(len(view.pods), _LEAST_POD_ROWS) + min(len(view.rounds), _LEAST_ROUND_ROWS)
        has_chart = bool(view.rounds and self.height) and room - least > chart.HEIGHT and not options.ascii_only
        room -= has_chart * (chart.HEIGHT + 1)
        round_rows = min(len(view.rounds), max(min(_LEAST_ROUND_ROWS, room // 2), room - len(view.pods), 1))
        yield from heading
        if view.pods:
            yield from (Text(), _pod_table(view.pods, room - round_rows, options.max_width))
        if has_chart:
            yield from (Text(), *chart.chart(view.rounds, end, min(options.max_width, _WIDEST_CHART)))
        if view.rounds:
            yield from (Text(), _round_table(view.rounds[-round_rows:], self.now, options.max_width))

    def _heading(self, end: datetime) -> list[Text]:
        view = self.view
        title = Text("  ").join([plain(view.name, "bold"), plain(view.phase, f"bold {style_of(view.phase)}")])
        lines = [title + plain("  " + " ".join(view.state.message.split()))]
        bounds = [f"{word} {size}" for word, size in (("min", view.min_replicas), ("max", view.max_replicas)) if size]
        facts = [
            count(view.replicas, "replica") + (f" ({', '.join(bounds)})" if bounds else ""),
            view.strategy,
            f"{view.restarts} of {count(view.max_restarts, 'restart')} used",
        ]
        if view.start_time:
            facts.append(f"{'ran' if view.stop_time else 'up'} {_since(view.start_time, end)}")
        lines.append(plain(", ".join(facts), "dim"))
        if save := view.last_checkpoint:
            lines.append(one_line(f"Saved {_since(save.time, self.now)} ago: {formatting.checkpoint(save)}", "dim"))
        if problem := other_problem(view.problem, view.state, view.warnings):
            # explain shows the stacks, which come after the first line
            lines.append(plain(f"{problem.reason}: {problem.message}".partition("\n")[0], "yellow"))
        lines += [plain(f"Warning, {each.reason}: {each.message}", "red") for each in view.warnings]
        if view.avoided_nodes:
            lines.append(one_line(f"Keeps off {', '.join(map(formatting.avoided_node, view.avoided_nodes))}", "yellow"))
        if failure := view.last_failure:
            lines.append(one_line(f"Fault {_since(failure.time, self.now)} ago. {formatting.fault(failure)}", "red"))
        return lines


def _since(time: datetime, now: datetime) -> str:
    return formatting.duration((now - time).total_seconds())


def _table(headers: list[str], rows: list[list[Text]], width: int) -> Table:
    """The last column is prose, and gets the width that the others leave."""
    table = Table(box=None, header_style="bold dim", padding=(0, 2, 0, 0))
    for index, header in enumerate(headers[:-1]):
        table.add_column(header, no_wrap=True)
        width -= 2 + max(len(header), *(row[index].cell_len for row in rows))
    has_prose = width > 10 and any(row[-1] for row in rows)
    if has_prose:
        table.add_column(headers[-1], no_wrap=True, max_width=width - 2)
    for row in rows:
        table.add_row(*(row if has_prose else row[:-1]))
    return table


def _pod_table(pods: list[PodView], most: int, width: int) -> Table:
    """What does not fit is summed up by state, so a pod that waits is never off the screen."""
    shown = len(pods) if len(pods) <= most else max(0, most - len(group_by_state(pods)))
    rows = [
        [plain(pod.ranks, "bold"), plain(pod.name), plain(pod.node), _state(pod.state), one_line(pod.message)]
        for pod in pods[:shown]
    ]
    for group in group_by_state(pods[shown:]):
        who = plain(f"+ {count(len(group.pods), 'pod')}" if len(group.pods) > 1 else group.pods[0])
        why = one_line(group.message) if group.message else one_line(name_some(group.pods, 1), "dim")
        rows.append([Text(), who, Text(), _state(group.state), why])
    return _table(["RANKS", "POD", "NODE", "STATE", "WHY"], rows, width)


def _round_table(rounds: list[HistoryEntry], now: datetime, width: int) -> Table:
    has_strategy = width >= _WIDTH_FOR_STRATEGY and any(entry.strategy for entry in rounds)
    has_redone = any(entry.steps_redone is not None for entry in rounds)
    rows = [
        [
            plain(entry.round),
            plain(f"{_since(entry.time, now)} ago"),
            _state(entry.cause),
            plain(entry.world_size, "bold"),
            plain("-" if entry.pause_milliseconds is None else formatting.pause(entry.pause_milliseconds), "yellow"),
            *[plain("-" if entry.steps_redone is None else entry.steps_redone, "yellow")] * has_redone,
            *[plain(entry.strategy or "-")] * has_strategy,
            one_line(entry.detail or "", "dim"),
        ]
        for entry in rounds
    ]
    known = [*["REDONE"] * has_redone, *["STRATEGY"] * has_strategy]
    return _table(["ROUND", "BEGAN", "CAUSE", "WORLD", "PAUSE", *known, ""], rows, width)


def _state(word: str) -> Text:
    return plain(word, style_of(word))
