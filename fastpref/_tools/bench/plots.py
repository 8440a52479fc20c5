"""A report as pictures: lines for a sweep, and bars otherwise."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fastpref._tools.bench.results import Report, Row

_SWEEPS = {"tokens": "scored tokens", "vocabulary": "vocabulary size"}
_OURS = "#d6481c"
_COLOURS = {
    "fastpref torch": "C1",
    "quack": "C6",
    "liger-cute": "indigo",
    "plain": "0.55",
    "compile": "C0",
    "transformers": "0.55",
    "trl": "C2",
    "liger": "C4",
    "cce": "C5",
    "verl": "C9",
    "torch-lce": "C8",
}
_NAMES = {
    "plain": "plain PyTorch",
    "compile": "torch.compile",
    "torch-lce": "PyTorch's chunked loss",
    "trl": "TRL",
    "transformers": "Transformers",
    "liger": "Liger",
    "liger-cute": "Liger (CuTe)",
    "cce": "Cut Cross-Entropy",
    "fastpref torch": "fastpref without its kernels",
    "fastpref head": "fastpref: fuses the output layer",
    "fastpref unpadded": "… and skips the padding",
    "fastpref packed": "… and reads each prompt once",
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
    figure.supxlabel(f"{machine}, torch {report.environment['torch']}", fontsize=8, color="0.4")
    for panel, own in zip(figure.subfigures(len(panels), squeeze=False)[:, 0], panels.values(), strict=True):
        if swept:
            _lines(panel, own, swept)
        else:
            _bars(panel, own)
    figure.savefig(path, dpi=110)


def _time(row: Row) -> float:
    return row.median / (row.matmul_seconds or 1)


def _labels(row: Row) -> tuple[str, str]:
    if row.case["job"] == "step":
        return "seconds for one training step", "peak memory in MiB, with weights and optimiser"
    return "time, in output-layer matmuls (G)" if row.matmul_seconds else "seconds", "extra memory in MiB"


def _bars(panel: Any, rows: list[Row]) -> None:
    names = [_NAMES.get(row.contender, row.contender) for row in rows]
    colours = [_COLOURS.get(row.contender, _OURS) for row in rows]
    times, sizes = [_time(row) for row in rows], [row.memory_mib or 0 for row in rows]
    texts = [f"{time:.3g}" for time in times], [f"{size:,.0f}" for size in sizes]
    if rows[0].case["job"] == "step" and not rows[0].contender.startswith("fastpref"):
        names[:2] = f"{names[0]} alone", *(name.replace("… and", "fastpref:") for name in names[1:2])
        if [row.contender for row in rows[1:]] == ["fastpref packed"]:  # which includes the other savings
            names[1] = "with fastpref"
        texts[0][1:] = (f"{time:.3g}  ({times[0] / time:.1f}× as fast)" for time in times[1:])
    panel.suptitle(rows[0].title, fontsize=10, wrap=True, parse_math=False)
    columns = zip(panel.subplots(1, 2, sharey=True), (times, sizes), texts, _labels(rows[0]), strict=True)
    for axes, widths, text, label in columns:
        axes.bar_label(axes.barh(names, widths, color=colours), text, padding=3, fontsize=9)
        axes.set(xlabel=label, xmargin=0.3, ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)


def _lines(panel: Any, rows: list[Row], swept: str) -> None:
    time, memory = panel.subplots(1, 2)
    for name in dict.fromkeys(row.contender for row in rows):
        own = sorted((row for row in rows if row.contender == name), key=lambda row: row.case[swept])
        style = {"label": _NAMES.get(name, name), "color": _COLOURS.get(name, _OURS), "marker": "o", "markersize": 3}
        time.plot([row.case[swept] for row in own], [_time(row) for row in own], **style)
        memory.plot([row.case[swept] for row in own], [max(row.memory_mib or 0, 1) for row in own], **style)
    time.set(xscale="log", xlabel=_SWEEPS[swept], ylabel=_labels(rows[0])[0], ylim=(0, None))
    memory.set(xscale="log", yscale="log", xlabel=_SWEEPS[swept], ylabel=_labels(rows[0])[1])
    case = rows[0].case
    panel.suptitle(f"{case['job']}, hidden size {case.get('depth')}, {case.get('dtype')}", fontsize=10)
    memory.legend(fontsize=8)
