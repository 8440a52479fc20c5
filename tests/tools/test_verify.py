"""`fastpref verify` passes on the real code, and fails on planted faults."""

import json
import shlex
import shutil

import pytest
import torch

from fastpref._autograd import schedule
from fastpref._tools.cli import main
from fastpref._tools.verify import cases
from tests.support.forks import forked
from tests.support.helpers import ROOT, python
from tests.support.models import tiny

QUICK = ["verify", "--backend=torch", "--problem=plain", "--dtype=float32"]


@pytest.mark.slow
def test_everything_passes_by_default(tmp_path, capsys, device):
    pytest.importorskip("tests.support.interpreter").hasten()
    assert main(["verify", "--json", str(tmp_path / "report.json")]) == 0
    printed = capsys.readouterr().out
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert ("interpreter" in printed) == (device == "cpu")
    assert f"{len(results)} of {len(results)} checks passed" in printed
    combinations = {(result["backend"], result["schedule"], result["dtype"]) for result in results}
    assert len(combinations) == (3 if device == "cpu" else 2) * len(cases.SCHEDULES) * len(cases.DTYPES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "flags"),
    [
        ("kernels/scan.py", "lanes < vocab_size - column", "lanes <= vocab_size - column", "triton score ragged"),
        ("kernels/logit_grads.py", "grad -= grad * raw * raw", "pass", "triton recomputed capped"),
        ("_engine/softmax_state.py", "a + grad_entropy * mean", "a", "torch entropy plain"),
    ],
)
def test_a_planted_fault_fails_with_a_line_that_reproduces_it(tmp_path, file, right, wrong, flags):
    copy = shutil.copytree(ROOT / "fastpref", tmp_path / "fastpref", ignore=shutil.ignore_patterns("__pycache__"))
    source = (copy / file).read_text(encoding="utf-8")
    assert source.count(right) == 1
    (copy / file).write_text(source.replace(right, wrong), encoding="utf-8")
    flags = "--backend={} --schedule={} --problem={}".format(*flags.split()).split()
    launch = python if file == "kernels/scan.py" else forked  # once as users start it, which takes seconds
    done = launch("-m", "fastpref", "verify", *flags, cwd=tmp_path, check=False)
    assert done.returncode == 1
    line = next(line for line in done.stdout.splitlines() if line.startswith("FAILED"))
    again = launch("-m", *shlex.split(line.split(": ")[1]), cwd=tmp_path, check=False)
    assert again.returncode == 1
    assert f"{line}\n0 of 1 checks passed" in again.stdout


def test_a_right_result_from_the_wrong_schedule_fails(monkeypatch, capsys):
    monkeypatch.setattr(schedule, "plan_groups", lambda *arguments, **options: None)
    assert main([*QUICK, "--schedule=single_pass"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED ran cached" in printed
    assert "0 of 7 checks passed" in printed


@pytest.mark.parametrize("name", ["score", "frozen", "kept", "recomputed", "entropy", "dpo", "rlpr"])
def test_the_first_release_s_choices_still_run_one_route(capsys, name):
    assert main([*QUICK, f"--schedule={name}"]) == 0
    assert "1 of 1 checks passed" in capsys.readouterr().out


def test_the_global_matmul_precision_is_set_aside_and_restored():
    torch.set_float32_matmul_precision("medium")
    try:
        assert main([*QUICK, "--schedule=kept"]) == 0
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "verdict"), [("cohere", "prompts are shared"), ("mamba", "unshared")])
def test_a_model(tmp_path, capsys, family, verdict):
    tiny(family).save_pretrained(tmp_path)
    assert main(["verify", "--model", str(tmp_path)]) == 0
    assert verdict in capsys.readouterr().out
