"""The scores found so far, in a folder beside the output, so that a killed run goes on where it stopped.

    settings.json    what the scores depend on
    *.jsonl          one file for each process of each run, and in it one line a batch: {"row": [chosen, rejected], ...}

Scores are kept by row, so a run may resume with another batch size or number of processes.
"""

import hashlib
import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from fastpref._tools.score.output import differences, write_lines

Scores = dict[int, list[float]]


class Journal:
    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.folder, self._settings = out.with_name(f"{out.name}.partial"), settings
        # Files are named after the settings, so that a run which is still going cannot add to another's scores.
        self._tag = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
        self._own = self.folder / f"{self._tag}-{uuid.uuid4().hex}.jsonl"

    def start(self, *, overwrite: bool) -> None:
        """Begin a journal, unless there is one with these settings. One with others is an error, or is overwritten."""
        path = self.folder / "settings.json"
        if path.exists() and (changed := differences(json.loads(path.read_bytes()), self._settings)):
            if not overwrite:
                raise ValueError(
                    f"{self.folder} holds an unfinished run with other settings ({changed}). Use those to resume it, "
                    "or add --overwrite to start again."
                )
            self.remove()
        self.folder.mkdir(exist_ok=True)
        write_lines(path, [self._settings])

    def read(self) -> Scores:
        """A line that a kill cut short has no newline, and is left out."""
        files = self.folder.glob(f"{self._tag}-*.jsonl")
        lines = (line for path in files for line in path.read_bytes().split(b"\n")[:-1])
        return {int(row): values for line in lines for row, values in json.loads(line).items()}

    def add(self, scores: Scores) -> None:
        with self._own.open("a", encoding="ascii") as file:
            file.write(json.dumps(scores) + "\n")

    def remove(self) -> None:
        shutil.rmtree(self.folder)
