"""One error for all the bad rows of a data set, so that a user can mend them in one go."""

from collections.abc import Sequence

_MOST_SHOWN = 10


def summary(problems: Sequence[str]) -> str:
    hidden = len(problems) - _MOST_SHOWN
    return " ".join(problems[:_MOST_SHOWN]) + (f" The same goes for {hidden} more." if hidden > 0 else "")


def refuse_rows(problems: Sequence[str], mend: str = "") -> None:
    if problems:
        raise ValueError(f"{summary(problems)} {mend}".rstrip())
