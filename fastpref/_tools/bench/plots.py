"""A report as pictures: lines for a sweep, and bars otherwise."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fastpref._tools.bench.results import Report, Row

_SWEEPS = {"tokens": "scored tokens", "vocabulary": "vocabulary"}
_OURS = "#d6481c"
_COLOURS = {
    "fastpref torch": "C1",
    "quack": "C6",
    "liger-cute": "indigo",
    "plain": "0.55",
    "compile": "C0",
    "trl": "C2",
    "liger": "C4",
    "cce": "C5",
    "verl": "C9",
    "torch-lce": "C8",
}


def draw(report: Report, path: Path) -> None:
    """A row of time and memory panels for each case, or for each sweep."""
    rows = [row for row in report.rows if row.status == "ok"]
    if not rows:
        raise ValueError("There is nothing to plot: no contender finished.")
    swept = next((key for key in _SWEEPS if len({row.case.get(key) for row in rows}) > 2), None)
    panels: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        panels[tuple(value for key, value in row.case.items() if key != swept)].append(row)
    figure = Figure(figsize=(10, 0.4 + (3 if swept else 2.2) * len(panels)), layout="constrained")
    machine = ", ".join(str(report.environment[key]) for key in ("device", "instructions") if key in report.environment)
    figure.suptitle(f"{machine}, torch {report.environment['torch']}", fontsize=10)
    for (time, memory), own in zip(figure.subplots(len(panels), 2, squeeze=False), panels.values(), strict=True):
        if swept:
            _lines(time, memory, own, swept)
        else:
            _bars(time, memory, own)
    figure.savefig(path, dpi=110)


def _time(row: Row) -> float:
    return row.median / (row.matmul_seconds or 1e-3)


def _labels(row: Row) -> tuple[str, str]:
    memory = "peak MiB" if row.case["job"] == "step" else "extra MiB"
    time = "time over one head matmul (G)" if row.matmul_seconds else "milliseconds"
    return f"{time}; lower is better", f"{memory}; lower is better"


def _bars(time: Any, memory: Any, rows: list[Row]) -> None:
    names, colours = [row.contender for row in rows], [_COLOURS.get(row.contender, _OURS) for row in rows]
    values = [_time(row) for row in rows], [row.memory_mib for row in rows]
    for axes, widths, label, spec in zip((time, memory), values, _labels(rows[0]), ("{:,.2f}", "{:,.0f}"), strict=True):
        axes.bar_label(axes.barh(names, widths, color=colours), fmt=spec, padding=2, fontsize=8)
        axes.set(xlabel=label, xmargin=0.22)
        axes.invert_yaxis()
    time.set_title(rows[0].title, fontsize=9, loc="left")


def _lines(time: Any, memory: Any, rows: list[Row], swept: str) -> None:
    for name in dict.fromkeys(row.contender for row in rows):
        own = sorted((row for row in rows if row.contender == name), key=lambda row: row.case[swept])
        style = {"label": name, "color": _COLOURS.get(name, _OURS), "marker": "o", "markersize": 3}
        time.plot([row.case[swept] for row in own], [_time(row) for row in own], **style)
        memory.plot([row.case[swept] for row in own], [max(row.memory_mib or 0, 1) for row in own], **style)
    time.set(xscale="log", xlabel=_SWEEPS[swept], ylabel=_labels(rows[0])[0], ylim=(0, None))
    memory.set(xscale="log", yscale="log", xlabel=_SWEEPS[swept], ylabel=_labels(rows[0])[1])
    case = rows[0].case
    time.set_title(f"{case['job']}, H={case.get('depth')}, {case.get('dtype')}", fontsize=9, loc="left")
    memory.legend(fontsize=8)
