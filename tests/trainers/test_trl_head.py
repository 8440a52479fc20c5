"""The call that TRL makes to a patched model: several ids a token, its cost, and under `torch.compile`."""

import math

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import fastpref
from tests.support.helpers import assert_gradient, assert_values
from tests.support.trainers import FUSED_HEAD, assert_same_logs, build, logs_of

pytestmark = pytest.mark.slow
V, WIDE = 258, 8190  # beside a wide head, the matmul for the labels' own logits is small


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("given", [["score_ids"], ["support_ids"], ["score_ids", "support_ids"]], ids="+".join)
def test_score_ids_and_support_ids_against_full_logits(tmp_path, given, pack):
    model = fastpref.trl.patch(build("GRPO", tmp_path), pack=pack).model
    ids, mask = torch.randint(2, V, (3, 9)), torch.ones(3, 9, dtype=torch.long)
    ids[1, :6], mask[2, 7:] = ids[0, :6], 0  # two rows share labels, each with a support of its own
    labels = ids.masked_fill((mask == 0) | (torch.arange(9) < 3), -100)
    support = (ids[..., None] + torch.rand(3, 9, 20).argsort(-1)[..., :5] + 1) % V
    support[..., 0], support[:, ::2, 4] = ids, -1
    sets = {"support_ids": support, "score_ids": support[..., 2:]}
    inputs = {"input_ids": ids, "attention_mask": mask}
    ours = model(**inputs, labels=labels, fused_lm_head=True, **{name: sets[name] for name in given})

    logits, scored = model(**inputs).logits[:, :-1] / 0.7, labels[:, 1:] != -100
    support, wanted = support[:, 1:], sets["score_ids"][:, 1:]
    drawn = logits.gather(2, support.clamp(min=0)).masked_fill(support < 0, -torch.inf)
    logprobs = logits - (drawn if "support_ids" in given else logits).logsumexp(2, keepdim=True)
    expected = {
        "log_probs": logprobs.gather(2, ids[:, 1:, None])[..., 0] * scored,
        "entropy": torch.distributions.Categorical(logits=logits).entropy() * scored,
    }
    if "score_ids" in given:
        expected["score_log_probs"] = logprobs.gather(2, wanted.clamp(min=0)) * (scored[..., None] & (wanted >= 0))
    for name, values in expected.items():
        assert_values(ours[name], values)
    upstream = [torch.randn_like(values) for values in expected.values()]
    actual, true = (
        torch.autograd.grad([each[name] for name in expected], list(model.parameters()), upstream)
        for each in (ours, expected)
    )
    for grad, true_grad in zip(actual, true, strict=True):
        assert_gradient(grad, true_grad, 1e-3)


def with_sampling_masks(trainer):
    """As vLLM would return them: each sampled token among a few others."""
    generate = trainer._generate_single_turn

    def masked(*arguments, **keywords):
        completions, logprobs, _ = generate(*arguments, **keywords)
        return completions, logprobs, [[[(t + 7 * k) % V for k in range(2 + t % 3)] for t in c] for c in completions]

    trainer._generate_single_turn = masked
    return trainer


def test_grpo_replays_the_sampling_mask(tmp_path):
    def trainer():
        return with_sampling_masks(build("GRPO", tmp_path, num_iterations=2))

    plain = build("GRPO", tmp_path, num_iterations=2)
    if "sampling_mask" not in plain._generate.__code__.co_varnames:
        pytest.skip("this release of TRL has no sampling mask")
    stock = logs_of(trainer())
    assert stock[0]["grad_norm"] != pytest.approx(logs_of(plain)[0]["grad_norm"], rel=0.01)
    for pack in (False, True):
        assert_same_logs(logs_of(fastpref.trl.patch(trainer(), pack=pack)), [dict(entry) for entry in stock])


def multiplications(trainer):
    """In the forward and backward pass of one micro-batch: all of them, and those of a matmul with a side of WIDE."""
    ids = torch.randint(2, V, (4, 33))
    batch = {"prompt_ids": ids[:, :1], "completion_ids": ids[:, 1:], "advantages": torch.linspace(-1, 1, 4)}
    batch |= {f"{part}_mask": torch.ones_like(batch[f"{part}_ids"]) for part in ("prompt", "completion")}
    batch["num_items_in_batch"] = torch.tensor(128)
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(trainer.model.train(), batch).backward()  # with any trial runs
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.compute_loss(trainer.model, batch).backward()
    sides = []
    for event in profile.profiler.kineto_results.events():  # `profile.events()` takes seconds to build their tree
        if event.name() in ("aten::mm", "aten::addmm", "aten::addmm_"):
            left, right = event.shapes()[event.name() != "aten::mm" :][:2]
            sides.append((*left, right[1]))
    return sum(map(math.prod, sides)), sum(math.prod(each) for each in sides if WIDE in each)


@pytest.mark.parametrize("workspace_mib", [640, 1])
@pytest.mark.parametrize(("lora", "entropy_coef", "most"), [({}, 0.01, 3), ({}, 0.0, 2), (None, 0.01, 4)])
def test_never_more_head_matmuls_than_the_stock_trainer(tmp_path, lora, entropy_coef, most, workspace_mib):
    def trainer():
        return build(
            "GRPO", tmp_path, lora=lora, entropy_coef=entropy_coef, beta=0.0, model_changes={"vocab_size": WIDE}
        )

    stock, stock_head = multiplications(trainer())
    patched, _ = multiplications(fastpref.trl.patch(trainer(), backend="torch", workspace_mib=workspace_mib))
    one_matmul = 128 * 32 * WIDE
    ours = (patched - (stock - stock_head)) / one_matmul
    assert 2 <= ours <= most + 0.05
    if FUSED_HEAD:  # before that, TRL kept the full logits
        assert ours <= stock_head / one_matmul + 0.05


@pytest.mark.parametrize("pack", [False, True])
def test_torch_compile_keeps_its_graphs_from_step_to_step(tmp_path, pack):
    saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8}
    compiling = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    stock = logs_of(build("DPO", tmp_path / "stock", **saving))

    fastpref.trl.patch(build("DPO", tmp_path / "before", max_steps=1), pack=True).train()  # its dispatchers stay

    class Count(transformers.TrainerCallback):
        def on_step_end(self, *unused, **others):
            frames.append(counters["frames"]["total"])

    torch.compiler.reset()
    counters.clear()
    frames, trainer = [], fastpref.trl.patch(build("DPO", tmp_path, **saving, **compiling), pack=pack)
    trainer.add_callback(Count())
    assert_same_logs(logs_of(trainer), stock, steps=8)
    assert counters["stats"]["calls_captured"] > 50  # the model was compiled, and not passed over
    assert frames[2:] == [frames[1]] * 6
    assert not any("recompile" in reason.lower() for reason in counters["unimplemented"])

    again = fastpref.trl.patch(build("DPO", tmp_path, **saving, **compiling), pack=pack)
    resumed = logs_of(again, str(tmp_path / "run" / "checkpoint-4"))
    assert [entry["loss"] for entry in resumed[:8]] == pytest.approx([entry["loss"] for entry in stock[:8]], abs=1e-4)
