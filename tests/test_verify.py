"""`fastpref verify` passes on the real code, and fails on planted faults."""

import json
import shlex
import shutil

import pytest

from fastpref._tools.cli import main
from tests.helpers import ROOT, python
from tests.models import tiny


def test_everything_passes_by_default(tmp_path, device):
    printed = python("-m", "fastpref", "verify", "--json", tmp_path / "report.json").stdout
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert ("interpreter" in printed) == (device == "cpu")
    assert f"{len(results)} of {len(results)} checks passed" in printed
    assert len({(result["backend"], result["schedule"], result["dtype"]) for result in results}) == 2 * 7 * 3


@pytest.mark.parametrize(
    ("file", "right", "wrong", "schedule"),
    [
        ("kernels/scan.py", "lanes < vocab_size - column", "lanes <= vocab_size - column", "score"),
        ("kernels/logit_grads.py", "grad -= grad * raw * raw", "pass", "recomputed"),
        ("_engine/softmax_state.py", "a + grad_entropy * mean", "a", "entropy"),
    ],
)
def test_a_planted_fault_fails_with_a_line_that_reproduces_it(tmp_path, file, right, wrong, schedule):
    path = (
        shutil.copytree(ROOT / "fastpref", tmp_path / "fastpref", ignore=shutil.ignore_patterns("__pycache__")) / file
    )
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    done = python("-m", "fastpref", "verify", "--backend=triton", f"--schedule={schedule}", cwd=tmp_path, check=False)
    assert done.returncode == 1
    line = next(line for line in done.stdout.splitlines() if line.startswith("FAILED"))
    again = python("-m", *shlex.split(line.split(": ")[1]), cwd=tmp_path, check=False)
    assert again.returncode == 1
    assert f"{line}\n0 of 1 checks passed" in again.stdout


@pytest.mark.parametrize(("family", "verdict"), [("cohere", "prompts are shared"), ("mamba", "unshared")])
def test_a_model(tmp_path, capsys, family, verdict):
    tiny(family).save_pretrained(tmp_path)
    assert main(["verify", "--model", str(tmp_path)]) == 0
    assert verdict in capsys.readouterr().out
