"""The OpenRLHF adapter against OpenRLHF's own actor and trainers. `.ci/run openrlhf` makes their environment."""

import copy
import json
import shlex
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import fastpref.openrlhf
from fastpref._tools.tiny import byte_tokenizer
from fastpref.openrlhf._logs import SAVING
from fastpref.openrlhf._patch import serve
from tests.support.frameworks import COUNTS, LOCAL_RAY
from tests.support.helpers import assert_gradient, assert_values, python
from tests.support.models import COMMON, MIXED, V, tiny

pytest.importorskip("openrlhf")
from tests.support.openrlhf_on_a_cpu import load

Actor = load("openrlhf.models").Actor
pytestmark = pytest.mark.slow
LAYOUTS = [(False, False), (True, False), (False, True), (True, True)]  # OpenRLHF's packing_samples, and our pack
RUN = "-m", "fastpref", "run", sys.executable
IN_A_WORKER = """
import ray, unittest.mock

@ray.remote
def score():
    import torch
    from tests.support.models import tiny
    from tests.support.openrlhf_on_a_cpu import load
    ids = torch.tensor([[2, 3, 4]])
    return type(load("openrlhf.models").Actor(tiny())(ids, None, ids > 0, True, return_logprobs=True)[1]).__name__

# Even with the dashboard and the statistics off, this server would ask clouds' metadata services where it runs.
unittest.mock.patch("ray._private.node.Node.start_api_server").start()
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
print(ray.get(score.remote()))
"""


@pytest.fixture(autouse=True)
def _eager():
    """OpenRLHF compiles its entropy."""
    with torch.compiler.set_stance("force_eager"):
        yield


def actors(folder, model, *, pack=False, **options):
    """A stock actor in float32, built as OpenRLHF builds it, and a patched copy."""
    model.save_pretrained(folder)
    stock = Actor(str(folder), attn_implementation="eager", temperature=0.6, **options).float()
    return stock, fastpref.openrlhf.patch(copy.deepcopy(stock), pack=pack)


def rollouts(width=11):
    """Rows 0 and 1 share a prompt. Row 0 has a tool's output between its actions, and row 2 is padded on the left."""
    ids, columns = torch.randint(2, V - 1, (3, 12)), torch.arange(12)
    ids[1, :5] = ids[0, :5]
    mask = ((columns >= torch.tensor([[0], [0], [2]])) & (columns < torch.tensor([[12], [8], [11]]))).long()
    actions = mask.bool() & (columns >= 5)
    actions[0, 7:9] = False
    return ids * mask, actions[:, -width:], mask


def assert_same_gradients(ours, theirs):
    pairs = [
        (a.grad, b.grad) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True) if b.grad is not None
    ]
    assert_gradient(*(torch.cat([grad.flatten() for grad in grads]) for grads in zip(*pairs, strict=True)), 1e-4)


def assert_same_actions(ours, theirs, ids, actions, mask, **media):
    weights, results = torch.randn(actions.shape), []
    for actor in (ours, theirs):
        logprobs, output = actor(ids, actions, mask, return_output=True, return_entropy=True, **media)
        assert output.entropy.shape == ids[:, 1:].shape
        entropy = output.entropy[:, -actions.shape[1] :] * actions
        aux_loss = output.aux_loss if "aux_loss" in output else torch.zeros(())
        ((logprobs * weights).sum() + entropy.sum() / 10 + aux_loss).backward()
        results.append((logprobs, entropy, aux_loss))
    for actual, expected in zip(*results, strict=True):
        assert_values(actual, expected)
    assert_same_gradients(ours, theirs)
    return results[0]


@pytest.mark.parametrize(("packing_samples", "pack"), LAYOUTS)
@pytest.mark.parametrize(("family", "width", "lora_rank"), [("llama", 11, 0), ("gemma2", 7, 0), ("qwen3", 11, 2)])
def test_actions_entropy_and_gradients_match(tmp_path, family, width, lora_rank, packing_samples, pack):
    stock, ours = actors(tmp_path, tiny(family), pack=pack, packing_samples=packing_samples, lora_rank=lora_rank)
    assert_same_actions(ours, stock, *rollouts(width))


@pytest.mark.parametrize(("packing_samples", "pack"), LAYOUTS)
def test_the_auxiliary_loss_matches(tmp_path, packing_samples, pack):
    stock, ours = actors(tmp_path, tiny("mixtral", num_experts_per_tok=2), pack=pack, packing_samples=packing_samples)
    assert assert_same_actions(ours, stock, *rollouts())[2] > 1


def test_images_match(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=COMMON | MIXED,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=V - 1,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    stock, ours = actors(tmp_path, model)
    ids, actions, mask = rollouts()
    ids[:2, 1:5] = V - 1
    assert_same_actions(ours, stock, ids, actions, mask, pixel_values=torch.randn(2, 3, 8, 8))
    with pytest.raises(ValueError, match="pixel_values"):
        fastpref.openrlhf.patch(ours, pack=True)(ids, actions, mask, pixel_values=torch.randn(2, 3, 8, 8))


def test_packing_feeds_no_padding_and_a_shared_prompt_once():
    actor, fed = fastpref.openrlhf.patch(Actor(tiny()), pack=True), []
    actor.model.model.embed_tokens.register_forward_hook(lambda module, ids, output: fed.append(ids[0].numel()))
    ids, actions, mask = rollouts()
    actor(ids, actions, mask)
    assert fed[-1] <= mask.sum() - 5


@pytest.mark.parametrize(("packing_samples", "pack"), LAYOUTS)
def test_all_log_probs_match_and_padding_gets_zero(tmp_path, packing_samples, pack):
    stock, ours = actors(tmp_path, tiny(), pack=pack, packing_samples=packing_samples)
    ids, _, mask = rollouts()
    stock.temperature = ours.temperature = 1.3
    expected = stock(ids, attention_mask=mask, return_logprobs=True) * mask[:, 1:] * mask[:, :-1]
    assert_values(ours(ids, attention_mask=mask, return_logprobs=True), expected)


def test_logits_are_made_only_for_a_call_that_asks_for_nothing_else(tmp_path):
    stock, ours = actors(tmp_path, tiny())
    ids, actions, mask = rollouts()
    assert torch.equal(ours(ids, None, mask, True).logits, stock(ids, None, mask, True).logits)
    with pytest.raises(AttributeError, match="makes no logits"):
        ours(ids, actions, mask, return_output=True)[1].logits  # noqa: B018


def test_a_copy_of_a_patched_actor_runs_its_own_weights():
    first = fastpref.openrlhf.patch(Actor(tiny()))
    second = copy.deepcopy(first)
    torch.nn.init.zeros_(second.model.lm_head.weight)
    ids, actions, mask = rollouts()
    assert_values(second(ids, actions, mask), -torch.tensor(V).log() * actions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ring_attn_group": object()}, "ring attention"),
        ({"action_mask": torch.ones(3, 12)}, r"action_mask must be \[3, 1 to 11\]"),
        ({"attention_mask": torch.ones(3, 11)}, "attention_mask must be"),
        ({"return_entropy": True}, "needs return_output"),
    ],
)
def test_what_cannot_be_served_is_refused(changes, message):
    call = dict(zip(("sequences", "action_mask", "attention_mask"), rollouts(), strict=True))
    with pytest.raises(ValueError, match=message):
        fastpref.openrlhf.patch(Actor(tiny()))(**call | changes)


def test_what_is_not_openrlhf_s_actor_is_refused(monkeypatch):
    class Custom(Actor):
        def forward(self, sequences):
            return sequences

    with pytest.raises(TypeError, match="got LlamaForCausalLM"):
        fastpref.openrlhf.patch(tiny())
    with pytest.raises(ValueError, match="Custom has a forward of its own"):
        fastpref.openrlhf.patch(Custom)
    Custom.forward.__module__ = Actor.__module__
    monkeypatch.setattr(Actor, "forward", Custom.forward)
    with pytest.raises(ValueError, match="This one takes self, sequences"):
        fastpref.openrlhf.patch(Actor)


@pytest.mark.parametrize(("packing_samples", "pack"), LAYOUTS)
def test_a_ppo_training_step_matches(tmp_path, monkeypatch, packing_samples, pack):
    ppo = load("openrlhf.trainer.ray.ppo_actor")
    monkeypatch.setattr(ppo, "torch_dist_barrier_and_cuda_sync", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    settings = {"actor.eps_clip_low_high": (0.2, 0.2), "actor.dual_clip": None, "actor.loss_agg_mode": "token-mean"}
    settings |= {"actor.policy_loss_type": "ppo", "actor.aux_loss_coef": 0, "actor.entropy_coef": 0.1}
    settings |= {"algo.kl.use_loss": True, "algo.kl.init_coef": 0.1, "algo.kl.estimator": "k3"}
    settings |= {"algo.kl.unbiased_gradient": False, "train.dynamic_batch_enable": False}
    strategy = mock.Mock(args=mock.Mock(**settings), ring_attn_group=None, backward=lambda loss, *_: loss.backward())
    strategy.args.algo.advantage = SimpleNamespace(
        is_correction_level="off", is_correction_mode="mask", is_correction_gating="ratio", is_correction_threshold=None
    )
    stock, ours = actors(tmp_path, tiny(), pack=pack, packing_samples=packing_samples)
    ids, actions, mask = rollouts()
    old, base = (stock(ids, actions, mask).detach() + torch.randn(actions.shape) / 5 for _ in range(2))
    experience = ppo.Experience(ids, mask, actions, old, base, advantages=torch.randn(actions.shape))
    counts, logs = {"dp_size": 1, "batch_num_tokens": actions.sum(), "global_batch_size": 3}, []
    for actor in (ours, stock):
        trainer = ppo.ActorPPOTrainer(strategy, actor, None, None, mock.MagicMock())
        metrics = trainer.training_step(experience, 0.1, 0, counts)["metrics"]
        logs.append(torch.stack([metrics[name] for name in ("policy_loss", "entropy_loss", "kl", "ppo_clip_ratio")]))
    assert_values(*logs)
    assert_same_gradients(ours, stock)


def test_ppo_s_logs_gain_the_counts(monkeypatch):
    kind = load("openrlhf.trainer.ray.ppo_actor").ActorPPOTrainer
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    SAVING.take()
    fastpref.openrlhf.patch(Actor(tiny()))(*rollouts())
    trainer = mock.MagicMock(max_epochs=0, dataloader_pin_memory=False, **{"replay_buffer.sample_batch_size": 1})
    assert kind.ppo_train(trainer, 0.1) == dict.fromkeys(COUNTS, 36)


def test_openrlhf_s_own_commands_log_the_same_under_zero_3(tmp_path):
    tiny(vocab_size=258).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    rows = [{"input": f"{n} and {n} make", "chosen": f" {2 * n}.", "rejected": " no" * n} for n in range(1, 13)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    common = ["--model.model_name_or_path", tmp_path, "--data.dataset", tmp_path / "rows.jsonl"]
    common += ["--ckpt.output_dir", tmp_path / "out", "--model.gradient_checkpointing_enable"]
    common += ["--logger.tensorboard_dir", tmp_path / "board"]
    common += shlex.split("--ds.zero_stage 3 --ds.attn_implementation sdpa --adam.lr 1e-3 --lr_warmup_ratio 0")
    common += shlex.split("--train.batch_size 4 --train.micro_batch_size 2 --train.max_epochs 1")
    commands = {
        "train_dpo": [*common, "--data.prompt_key", "input", "--model.nll_loss_coef", "0.1"],
        "train_sft": [*common, "--data.output_key", "chosen"],
    }
    logs = tmp_path / "logs.json"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"deepspeed.launcher.runner --num_gpus 2 --master_port {port} --module tests.support.openrlhf_on_a_cpu"
    words = *RUN, "-m", *launch.split(), logs, json.dumps(commands, default=str)
    printed = python(*words, DS_ACCELERATOR="cpu", HF_HOME=str(tmp_path / "cache")).stderr
    assert printed.count("fastpref: ") == printed.count("Actor runs its head on the") == 1
    stock, *patched = json.loads(logs.read_bytes())
    for run, packs in zip(patched, (False, True), strict=True):
        for name, steps in stock.items():
            counts = [[step.pop(f"train/{count}") for count in COUNTS] for step in run[name]]
            assert [fed < padded for fed, padded in counts] == [packs] * 3
            assert run[name] == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in steps]


def test_fastpref_run_reaches_the_workers_of_a_local_ray():
    done = python(*RUN, "-c", IN_A_WORKER, DS_ACCELERATOR="cpu", **LOCAL_RAY)
    assert done.stdout.split()[-1] == "ActorOutput"
    assert "nothing was patched" not in done.stderr


def test_under_fastpref_run_what_cannot_be_served_runs_as_stock(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Actor, "forward", Actor.forward)  # which puts it back afterwards
    monkeypatch.setattr(SAVING, "has_spoken", False)
    (actor, _), (ids, actions, mask) = actors(tmp_path, tiny()), rollouts()
    actor.model.lm_head.register_forward_hook(lambda head, states, logits: logits.roll(1, -1))
    expected = actor(ids, actions, mask)
    serve(Actor, "auto")
    assert all(torch.equal(actor(ids, actions, mask), expected) for _ in range(2))
    assert capsys.readouterr().err.count("runs as stock: fastpref cannot reproduce the head") == 1
