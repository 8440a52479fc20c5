"""Every Python block in the README and docs runs, with a tiny model in place of the one that it names."""

import re

import pytest
import torch

import fastpref
from fastpref._tools.tiny import byte_tokenizer, random_llama
from tests.support.forks import two_ranks
from tests.support.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
LAUNCHED = ("# torchrun", "# deepspeed")  # the second kind is run by test_openrlhf.py


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    random_llama().save_pretrained(tmp_path / "tiny")
    byte_tokenizer().save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    return lambda page: [b.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "tiny")) for b in blocks(page)]


def run(sources):
    names = {}
    for source in sources:
        if not source.startswith(LAUNCHED):
            exec(source, names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_recipes_run(recipes, page):
    names = run(recipes(page))
    if trainer := names.get("trainer"):
        assert trainer.state.global_step == 1
    assert all(value.isfinite().all() for value in names.values() if isinstance(value, torch.Tensor))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "\n# torchrun" in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_the_recipes_for_two_processes_run(recipes, tmp_path, page):
    start, *others = recipes(page)
    end = "print('finished', flush=True)\n__import__('os')._exit(0)"  # as in ranks/models.py
    for recipe in (source for source in others if source.startswith("# torchrun")):
        (script := tmp_path / "train.py").write_text(start + recipe + end, encoding="utf-8")
        assert two_ranks(script).count("finished") == 2


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    public = [*fastpref.__all__, *fastpref.hf.__all__, *fastpref.trl.__all__, "verl.patch", "openrlhf.patch"]
    assert [name for name in public if not re.search(rf"\b{name}\b", text)] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
