"""The scores found so far, in a folder beside the output, so that a killed run goes on where it stopped.

    fastpref.lock             held by the one run that may write the output
    fastpref-settings.json    what the scores depend on
    fastpref-*.jsonl          one for each process of each run, with one line a batch: {"row": [chosen, rejected], ...}
    fastpref-own-folder       is there if a run made the folder. No other file in it is ever touched.

Scores are kept by row, so a run may resume with another batch size or number of processes.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from fastpref._tools.score.output import differences, write_rows

Scores = dict[int, list[float]]


class Journal:
    def __init__(self, out: Path) -> None:
        self._out, self.folder = out, out.with_name(f"{out.name}.partial")
        self._settings, self._own = (
            self.folder / "fastpref-settings.json",
            self.folder / f"fastpref-{uuid.uuid4()}.jsonl",
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs off this output. If no scores are left to resume from, nothing is left behind."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"The run needs a folder {self.folder}, and that is a file. Move it, or change --out.")
        marker, lock = self.folder / "fastpref-own-folder", filelock.FileLock(self.folder / "fastpref.lock", timeout=0)
        with suppress(FileExistsError):
            self.folder.mkdir()
            marker.touch()
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"Another run is writing {self._out}. Wait for it, or change --out.") from None
        try:
            yield
        finally:
            is_over = not any(self._parts())
            if is_over:
                self.clear()
                with suppress(OSError):  # Windows removes it on release instead
                    Path(lock.lock_file).unlink()
            lock.release()
            if is_over:
                with suppress(OSError):  # the folder is the user's, or holds files of theirs
                    marker.unlink()
                    self.folder.rmdir()

    def start(self, settings: dict[str, Any], *, overwrite: bool) -> None:
        """Begin a journal, unless there is one with these settings. One with others is an error, or is overwritten."""
        stored = json.loads(self._settings.read_bytes()) if self._settings.exists() else {}
        if changed := differences(stored, settings):
            if any(self._parts()) and not overwrite:
                raise ValueError(
                    f"{self.folder} holds an unfinished run with other settings ({changed}). Use those to resume it, "
                    "or add --overwrite to start again."
                )
            self.clear()
            write_rows(self._settings, [settings], self.folder, array=False)

    def read(self) -> Scores:
        """A line that a kill cut short has no newline, and is left out."""
        lines = (line for path in self._parts() for line in path.read_bytes().split(b"\n")[:-1])
        return {int(row): values for line in lines for row, values in json.loads(line).items()}

    def add(self, scores: Scores) -> None:
        with self._own.open("a", encoding="ascii") as file:
            file.write(json.dumps(scores) + "\n")

    def clear(self) -> None:
        for path in [*self._parts(), *self.folder.glob("fastpref-*.draft"), self._settings]:
            path.unlink(missing_ok=True)

    def _parts(self) -> Iterator[Path]:
        return self.folder.glob("fastpref-*-*-*-*-*.jsonl")
