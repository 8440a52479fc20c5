"""Every Python block in the README and docs runs, with a tiny model in place of the one that it names."""

import re

import pytest
import torch

import fastpref
from fastpref._tools.tiny import byte_tokenizer, random_llama
from tests.helpers import ROOT, assert_values, problem, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
        if not source.startswith("# torchrun"):
            exec(source, names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_recipes_run(recipes, page):
    names = run(recipes(page))
    if trainer := names.get("trainer"):
        assert trainer.state.global_step == 1
    assert all(value.isfinite().all() for value in names.values() if isinstance(value, torch.Tensor))


def test_the_fsdp2_recipe_runs(recipes, tmp_path):
    start, *others = recipes(ROOT / "docs" / "integrations.md")
    (recipe,) = (source for source in others if source.startswith("# torchrun"))
    end = "print('finished', flush=True)\nos._exit(0)"  # as in two_ranks.py
    (script := tmp_path / "train.py").write_text(start + recipe + end, encoding="utf-8")
    assert torchrun(script).stdout.count("finished") == 2


def test_the_verl_and_openrlhf_functions_match_full_logits(recipes):
    start, *_, functions = recipes(ROOT / "docs" / "integrations.md")
    names, inputs = run([start, functions]), problem(2, 5)
    expected = fastpref.reference.token_stats(*inputs, temperature=0.5)
    assert_values(torch.stack(names["linear_cross_entropy"](*inputs, 0.5)), torch.stack(expected[:2]).flatten(1))

    model, ids = names["model"], torch.randint(2, 258, (2, 9))
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    logits = model(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    expected = logits[:, -5:-1].log_softmax(-1).gather(2, ids[:, -4:, None])[..., 0]
    assert_values(names["action_log_probs"](model, ids, 4, mask), expected)


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    public = [*fastpref.__all__, *fastpref.hf.__all__, *fastpref.trl.__all__]
    assert [name for name in public if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
