"""An evaluation's margins as a table, as JSON and as a picture."""

import math
import statistics
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastpref._tools.score.output import as_json

FORMAT_VERSION = 1
_Z = statistics.NormalDist().inv_cdf(0.975)
_MOST_DRAWN = 30  # groups


class Summary(NamedTuple):
    pairs: int
    accuracy: float  # the share of margins above 0
    accuracy_interval: tuple[float, float]  # Wilson's, at 95%
    ties: int
    mean_margin: float
    margin_standard_error: float | None
    kl_per_token: float | None

    @classmethod
    def of(cls, margins: Tensor, kl: Tensor | None) -> "Summary":
        n, share = len(margins), (margins > 0).double().mean().item()
        centre, radius = share + _Z**2 / (2 * n), _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
        low, high = (min(max((centre + sign * radius) / (1 + _Z**2 / n), 0.0), 1.0) for sign in (-1, 1))
        error = margins.std().item() / math.sqrt(n) if n > 1 else None
        per_token = None if kl is None else (kl[:, 0].sum() / kl[:, 1].sum().clamp(min=1)).item()
        interval = min(low, share), max(high, share)
        return cls(n, share, interval, int((margins == 0).sum()), margins.mean().item(), error, per_token)

    def cells(self) -> list[str]:
        error = "" if self.margin_standard_error is None else f" +- {self.margin_standard_error:.2g}"
        interval = " to ".join(f"{end:.1%}" for end in self.accuracy_interval)
        cells = [str(self.pairs), f"{self.accuracy:.1%}", interval, str(self.ties), f"{self.mean_margin:.4g}{error}"]
        return cells if self.kl_per_token is None else [*cells, f"{self.kl_per_token:.4g}"]


class Report(NamedTuple):
    measure: str  # what a reward is
    names: list[str]  # of the pairs
    margins: Tensor  # [pairs]
    kl: Tensor | None  # [pairs, 2]: its sum over both completions, and their tokens
    column: str | None
    groups: list[Any]  # each pair's value in that column
    left_out: int

    def summaries(self) -> tuple[Summary, dict[str, Summary]]:
        """Of all the pairs, and of each group. If some values are not text, all are written as JSON, to stay apart."""
        members, is_text = defaultdict(list), all(isinstance(value, str) for value in self.groups)
        for index, value in enumerate(self.groups):
            members[unicodedata.normalize("NFC", value) if is_text else as_json(value)].append(index)
        kl = self.kl
        parts = {key: Summary.of(self.margins[own], None if kl is None else kl[own]) for key, own in members.items()}
        return Summary.of(self.margins, kl), parts

    def table(self) -> str:
        whole, parts = self.summaries()
        lines = [[self.column or "", "pairs", "accuracy", "95% interval", "ties", "mean margin", "KL a token"]]
        lines += [[_shown(key), *part.cells()] for key, part in parts.items()] + [["(all)", *whole.cells()]]
        widths = [max(map(len, column)) for column in zip(*lines, strict=False)]
        rows = ("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
        notes = [f"Left out: {self.left_out} overlong pairs."] if self.left_out else []
        return "\n".join([f"By {self.measure}:", *rows, *notes])

    def as_json(self, inputs: dict[str, Any]) -> dict[str, Any]:
        whole, parts = self.summaries()
        return {
            "format_version": FORMAT_VERSION,
            **inputs,
            "measure": self.measure,
            **whole._asdict(),
            "left_out": self.left_out,
            "by": self.column,
            "groups": {key: part._asdict() for key, part in parts.items()},
            "margins": dict(zip(self.names, self.margins.tolist(), strict=True)),
        }

    def draw(self, path: Path) -> None:
        """The margins' histogram, and the accuracy of the largest groups."""
        from matplotlib.figure import Figure

        whole, parts = self.summaries()
        largest = sorted(parts.items(), key=lambda item: -item[1].pairs)[:_MOST_DRAWN]
        labels, drawn = zip(*largest, ("(all)", whole), strict=True)
        figure = Figure(figsize=(10, max(3.5, 1 + 0.3 * len(drawn))), layout="constrained")
        figure.suptitle(f"By {self.measure}".replace("$", r"\$"), fontsize=9, wrap=True)
        left, right = figure.subplots(1, 2)
        left.hist(self.margins.numpy(), bins=min(50, 5 + len(self.margins) // 4))
        left.axvline(0, color="black", linewidth=0.8)
        left.set(xlabel="margin: the chosen reward less the rejected one", ylabel="pairs")
        errors = [[abs(part.accuracy_interval[end] - part.accuracy) for part in drawn] for end in (0, 1)]
        right.errorbar([part.accuracy for part in drawn], range(len(drawn)), xerr=errors, fmt="o", capsize=3)
        right.axvline(0.5, color="black", linewidth=0.8, linestyle=":")
        ticks = [f"{_shown(label)}, n={part.pairs}" for label, part in zip(labels, drawn, strict=True)]
        right.set_yticks(range(len(drawn)), ticks, parse_math=False)
        right.set(xlim=(-0.02, 1.02), ylim=(len(drawn) - 0.5, -0.5), xlabel="accuracy, with its 95% interval")
        figure.savefig(path, dpi=110)


def _shown(label: str) -> str:
    text = label if label.isprintable() and label and label == label.strip() else repr(label)
    return text if len(text) <= 40 else f"{text[:37]}..."
