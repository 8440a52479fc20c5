"""The command line: the demo, help and bad flags."""

import math
import platform
import re

import pytest

from fastpref._tools.cli import main
from fastpref._tools.tiny import byte_tokenizer, random_llama


def assert_learns(printed):
    losses, margins = zip(*(map(float, row) for row in re.findall(r"\d/\d +(\S+) +(\S+)", printed)), strict=True)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < losses[0] - 0.02
    assert margins[-1] > margins[0]
    assert float(re.search(r"reference: (\S+)", printed)[1]) < 2e-4
    assert re.search(r"Backend: (cpu|torch|triton).*MiB", printed, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--offline"], pytest.param(["--steps=2"], marks=pytest.mark.hub)])
def test_demo(capsys, options):
    assert main(["demo", *options]) == 0
    assert_learns(printed := capsys.readouterr().out)
    if "--offline" not in options and platform.machine() == "x86_64":  # a real head is large enough for the kernels
        assert "Backend: torch" not in printed


@pytest.mark.slow
def test_demo_from_a_folder_without_a_chat_template(tmp_path, capsys):
    (tokenizer := byte_tokenizer()).chat_template = None
    tokenizer.save_pretrained(tmp_path), random_llama().save_pretrained(tmp_path)
    assert main(["demo", "--model", str(tmp_path), "--lr=1e-3", "--steps=3"]) == 0
    assert_learns(capsys.readouterr().out)


@pytest.mark.parametrize("command", ["demo", "score", "verify", "bench"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "invalid choice"),
        ("run --no-pack", "name a command"),
        ("run --fast trl dpo", "unrecognized arguments: --fast"),
        ("demo --steps 0", "at least 1"),
        ("demo --model ./nowhere/at/all", "cannot load"),
        ("verify --device tpu", "not among this machine's devices"),
        ("verify --json nowhere/report.json", "folder that exists"),
        ("score model data.jsonl", "--out"),
        ("score model nowhere.jsonl --out out.jsonl", "nowhere.jsonl does not exist"),
        ("score model pyproject.toml --out out.jsonl", "must end in its format"),
        ("bench fast", "unknown job"),
        ("bench --tokens 1000000000000", "needs at least"),
        ("bench --scored 2", "--scored"),
        ("bench step --tokens 5", "does not apply"),
        ("bench --plot plot.txt", "must end in"),
        ("bench --show pyproject.toml", "is not a result"),
    ],
)
def test_a_bad_flag_gets_one_line(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
