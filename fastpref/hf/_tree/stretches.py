"""The stretches of tokens that several micro-batches of a step begin with, and when it pays to store each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastpref.hf._tree.tree import PrefixTree, common_length

StepRows = Sequence[Sequence[np.ndarray]]  # the rows of each micro-batch

_STORING = 1 / 3  # a pass without gradient, as a share of one with
_LEAST_GAIN = 32  # tokens; a stretch that saves fewer is not worth its operators in every layer


@dataclass(eq=False)
class Stretch:
    """An edge of the whole step's prefix tree. Whoever uses it also uses its parent."""

    path: np.ndarray  # all tokens up to its end
    users: list[int]  # the micro-batches, in order
    parent: "Stretch | None" = None

    @property
    def start(self) -> int:
        return 0 if self.parent is None else len(self.parent.path)

    @property
    def size(self) -> int:
        return len(self.path) - self.start

    def gain(self, first: int) -> float:
        """The tokens that are saved by storing it at micro-batch `first`. Its last user feeds it anyway."""
        return self.size * (sum(user >= first for user in self.users) - 1 - _STORING)

    def is_in(self, row: np.ndarray) -> bool:
        return len(row) > len(self.path) and np.array_equal(row[: len(self.path)], self.path)

    def is_cut_by(self, row: np.ndarray) -> bool:
        """Whether the row leaves it, or ends, before its end."""
        return self.start < common_length(row, self.path) < len(self.path)


def shared_stretches(batches: StepRows) -> list[Stretch]:
    """Those that are worth carrying, each after its parent. A row's last token is in none, so no pass is empty."""
    rows = sorted(
        ((row[:-1], user) for user, batch in enumerate(batches) for row in batch), key=lambda x: x[0].tobytes()
    )
    common = np.array([common_length(one, other) for (one, _), (other, _) in pairwise(rows)])
    found: list[Stretch] = []
    waiting: list[tuple[int, int, Stretch | None]] = [(0, len(rows), None)]
    while waiting:  # the sorted rows from `first` to `stop` share a path, and part where neighbours share least
        first, stop, parent = waiting.pop()
        if len(users := sorted({user for _, user in rows[first:stop]})) < 2:
            continue
        if depth := int(common[first : stop - 1].min()):
            found.append(parent := Stretch(rows[first][0][:depth], users, parent))
        cuts = [first, *(first + 1 + np.flatnonzero(common[first : stop - 1] == depth)).tolist(), stop]
        waiting += [(*bounds, parent) for bounds in pairwise(cuts)]
    wanted: set[Stretch | None] = set()
    for stretch in reversed(found):
        if stretch in wanted or stretch.gain(0) >= _LEAST_GAIN:
            wanted |= {stretch, stretch.parent}
    return [stretch for stretch in found if stretch in wanted]


def openings(batches: StepRows, stretches: list[Stretch], costs: Sequence[int], cap: float) -> list[list[Stretch]]:
    """For each micro-batch, the stretches that are stored just before it. Those alive together cost at most `cap`."""
    alive: dict[Stretch | None, int] = {None: 0}
    found = []
    for index, rows in enumerate(batches):
        new: dict[Stretch, int] = {}
        for stretch, cost in zip(stretches, costs, strict=True):
            if index in stretch.users[:-1] and stretch not in alive and stretch.parent in alive.keys() | new.keys():
                new |= {stretch: cost} if sum(alive.values()) + sum(new.values()) + cost <= cap else {}
        if new:  # where launches bound a GPU, a further pass costs as much as this micro-batch's forward pass
            fed = PrefixTree.of(np.concatenate(rows), np.array([*map(len, rows)])).num_tokens
            fed -= sum(each.size for each in alive if each is not None and index in each.users[:-1])
            new = new if sum(each.gain(index) for each in new) >= max(fed / 4, _LEAST_GAIN) else {}
        found.append(list(new))
        alive = {each: cost for each, cost in (*alive.items(), *new.items()) if each is None or index < each.users[-1]}
    return found
