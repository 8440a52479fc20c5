"""A run's results, as rows, as a table and as versioned JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

_FORMAT_VERSION = 1


@dataclass
class Row:
    title: str
    case: dict[str, Any]
    contender: str
    status: str = "ok"  # or "missing", "unsupported", "out of memory", "failed", "wrong", "cut short"
    note: str = ""  # the way that won and any that failed, or the reason for the status
    seconds: list[float] = field(default_factory=list)
    matmul_seconds: float | None = None  # G
    items: int = 0  # tokens in a head job, pairs in a whole step
    memory_mib: float | None = None
    value_error: float | None = None
    gradient_error: float | None = None

    @property
    def verdict(self) -> str:
        return f"{self.status}: {self.note}" if self.note else self.status

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def spread(self) -> float | None:
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.seconds) < 2:
            return None
        low, high = np.percentile(self.seconds, [25, 75])
        return float(high - low) / 2 / self.median


@dataclass
class Report:
    command: str
    environment: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        header = {"format_version": _FORMAT_VERSION, "command": self.command, "environment": self.environment}
        rows = ",\n".join(json.dumps(asdict(row), allow_nan=False) for row in self.rows)
        path.write_text(f'{json.dumps(header)[:-1]}, "rows": [\n{rows}\n]}}\n', encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] != _FORMAT_VERSION:
                raise ValueError(f"its format_version is {saved['format_version']!r}, and this release reads 1")
            report = cls(saved["command"], saved["environment"], [Row(**row) for row in saved["rows"]])
            report.check()
        except (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is not a result of `fastpref bench`: {error!r}") from error
        return report

    def check(self) -> None:
        """Raise unless the report can be printed and drawn."""
        if missing := {"device", "torch"} - self.environment.keys():
            raise ValueError(f"its environment lacks {sorted(missing)}")
        for row in self.rows:
            times = row.seconds + ([] if row.matmul_seconds is None else [row.matmul_seconds])
            if not all(0 < time < math.inf for time in times):
                raise ValueError(f"{row.contender} has a time that is not a positive number, in {row.title}")
            if row.status == "ok" and (not row.seconds or row.memory_mib is None or not math.isfinite(row.memory_mib)):
                raise ValueError(f"{row.contender} has no time or no memory, in {row.title}")
        str(self)

    def __str__(self) -> str:
        return f"{self.command}\n{self.heading}\n{table(self.rows)}"

    @property
    def heading(self) -> str:
        facts = dict(self.environment)
        device, instructions = facts.pop("device"), facts.pop("instructions", None)
        if instructions is None and "CPU" in device:  # from the first release, which had one backend for a CPU
            instructions = "fastpref's torch backend"
        versions = ", ".join(f"{name} {version}" for name, version in facts.items())
        return f"{device} ({instructions}); {versions}\n" if instructions else f"{device}; {versions}\n"


def failure(error: Exception) -> tuple[str, str]:
    """The status and note of a contender that raised."""
    reason = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
        return "out of memory", ""
    return "missing" if isinstance(error, ModuleNotFoundError) else "failed", reason


def table(rows: list[Row]) -> str:
    return "\n".join(_section(title, list(own)) for title, own in groupby(rows, lambda row: row.title))


def _section(title: str, rows: list[Row]) -> str:
    whole_step, matmul = rows[0].case["job"] == "step", rows[0].matmul_seconds
    names = ("speed-up", "pairs/s", "peak MiB") if whole_step else ("G", "tokens/s", "extra MiB")
    facts = [f"G = {matmul * 1e3:.3f} ms"] if matmul else []
    lines = [f"{title} ({', '.join([*facts, f'rounds = {max(len(row.seconds) for row in rows)}'])})"]
    lines.append(f"  {'':18}{'ms':>10}{'±':>6}{names[0]:>9}{names[1]:>12}{names[2]:>11}{'error':>9}{'gradient':>9}")
    for row in rows:
        if row.status != "ok":
            lines.append(f"  {row.contender:18}{row.verdict}")
            continue
        ratio = row.median / matmul if matmul else None
        if whole_step and rows[0].status == "ok":
            ratio = rows[0].median / row.median
        cells = [
            (row.median * 1e3, "10.3f"),
            (row.spread, "6.1%"),
            (ratio, "9.2f"),
            (row.items / row.median, "12,.2f" if whole_step else "12,.0f"),
            (row.memory_mib, "11,.0f"),
            (row.value_error, "9.1e"),
            (row.gradient_error, "9.1e"),
        ]
        text = "".join(" " * len(format(0, spec)) if value is None else format(value, spec) for value, spec in cells)
        lines.append(f"  {row.contender:18}{text}  {row.note}".rstrip())
    return "\n".join(lines) + "\n"
