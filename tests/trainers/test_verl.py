"""The verl plug-in against verl's own code. `.ci/run verl` makes an environment for these tests."""

import contextlib
import json
import sys
import types

import pytest
import torch

import fastpref.verl
from fastpref._tools.verify.cases import schedules_run
from tests.support import frameworks
from tests.support.frameworks import COUNTS, PAIRS, write_model, write_rows
from tests.support.helpers import ROOT, assert_gradient, assert_values, problem, python, torchrun
from tests.support.models import IDS, own_logprobs, tiny, with_lora

chunked = pytest.importorskip("verl.utils.experimental.torch_functional")
kernel = pytest.importorskip("verl.utils.kernel.linear_cross_entropy")
pytestmark = pytest.mark.slow
FusedLinearForPPO = chunked.FusedLinearForPPO
STOCK_FORWARD, STOCK_KERNEL = FusedLinearForPPO.forward, kernel.linear_cross_entropy
OWNERS = """
import verl
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy as kernel
for function in (FusedLinearForPPO.forward, getattr(kernel, "func", None) or kernel.__self__):
    print(function.__module__.split(".")[0])
"""


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    FusedLinearForPPO.forward, kernel.linear_cross_entropy = STOCK_FORWARD, STOCK_KERNEL


@pytest.fixture
def _verl_s_kernels_on_a_cpu(monkeypatch):
    """Triton interprets them. Their launcher asserts a GPU, and sums into memory that it has not cleared."""
    monkeypatch.setattr(torch.cuda.nvtx, "range", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch, "empty", torch.zeros)
    native = pytest.importorskip("triton.runtime.interpreter")._interpreter
    store = native.store  # the interpreter makes integers of a mask that has a scalar comparison in it
    monkeypatch.setattr(native, "store", lambda pointers, values, mask: store(pointers, values, mask.astype(bool)))


def run(function, hidden, weight, *others):
    """The log-probs, the entropy, and both gradients of an uneven sum of the two."""
    values = function(hidden, weight, *others)
    loss = sum((each * torch.linspace(0.5, 2, each.numel()).view(each.shape)).sum() for each in values)
    return values, torch.autograd.grad(loss, (hidden, weight))


def assert_same(ours, theirs):
    for actual, expected in zip(ours[0], theirs[0], strict=True):
        assert actual.shape == expected.shape
        assert_values(actual, expected)
    for actual, expected in zip(ours[1], theirs[1], strict=True):
        assert_gradient(actual, expected)


@pytest.mark.parametrize("shape", [(9,), (2, 7)])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_default_path_matches_verl_s(shape, temperature):
    inputs = *problem(*shape), temperature
    theirs = run(FusedLinearForPPO(chunk_size=4), *inputs)
    fastpref.verl.patch()
    assert FusedLinearForPPO.forward is not STOCK_FORWARD
    assert_same(run(FusedLinearForPPO(chunk_size=4), *inputs), theirs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="interprets verl's kernels")
@pytest.mark.parametrize(
    ("states", "labels", "reduction"),
    [((16,), (16,), "none"), ((2, 8), (2, 8), "Sum"), ((16, 1), (1, 16), "none"), ((2, 8), (2, 8), "mean")],
)
def test_the_triton_path_matches_verl_s_own_kernels(request, monkeypatch, states, labels, reduction):
    hidden, weight = torch.randn(*states, 128, requires_grad=True), (torch.randn(1024, 128) / 4).requires_grad_()
    inputs = hidden, weight, torch.randint(1024, labels), 0.6, reduction
    fastpref.verl.patch()
    ours = run(kernel.linear_cross_entropy, *inputs)
    request.getfixturevalue("_verl_s_kernels_on_a_cpu")
    theirs = run(STOCK_KERNEL, *inputs)
    monkeypatch.undo()
    assert_same(ours, theirs)


@pytest.mark.parametrize(("bonus", "later"), [(False, "frozen_head"), (True, "cached")])
def test_a_frozen_head_s_schedule_follows_the_entropy_bonus(bonus, later):
    hidden, weight, labels = problem(5)
    fastpref.verl.patch()
    with schedules_run() as ran:
        for _ in range(2):
            logprobs, entropy = FusedLinearForPPO()(hidden, weight.detach(), labels)
            (logprobs + entropy if bonus else logprobs).sum().backward()
    assert ran == ["frozen_head", later]


def test_a_module_that_imported_the_function_earlier_gets_the_latest_patch(monkeypatch):
    early = types.ModuleType("verl.early")
    early.linear_cross_entropy = STOCK_KERNEL
    monkeypatch.setitem(sys.modules, early.__name__, early)
    for workspace_mib in (1, 2):
        fastpref.verl.patch(workspace_mib=workspace_mib)
        assert early.linear_cross_entropy is kernel.linear_cross_entropy is not STOCK_KERNEL


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reduction": "max"}, "reduction 'max'"),
        ({"temperature": torch.ones(3)}, "temperature must be a number"),
        ({"temperature": 0.0}, "temperature"),
        ({"labels": torch.tensor([0, 1, 300])}, "300"),
        ({"labels": torch.tensor([0, 1])}, "labels must have shape"),
    ],
)
def test_what_cannot_be_served_is_refused(changes, message):
    fastpref.verl.patch()
    with pytest.raises((TypeError, ValueError), match=message):
        kernel.linear_cross_entropy(**dict(zip(("hidden", "weight", "labels"), problem(3), strict=True)) | changes)


def test_a_shard_of_ulysses_is_scored_by_the_labels_that_it_is_given(monkeypatch):
    from verl.models.transformers.monkey_patch import apply_monkey_patch

    fastpref.verl.patch()
    apply_monkey_patch(model := tiny("cohere"), use_fused_kernels=True, fused_kernels_backend="triton")
    monkeypatch.setattr("verl.utils.ulysses.get_ulysses_sequence_parallel_world_size", lambda: 2)
    found = model(input_ids=IDS[:, :-1], shift_labels=IDS[:, 1:], temperature=0.6, return_dict=True)
    assert_values(found.log_probs, own_logprobs(model(IDS).logits / 0.6))


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("llama", False, None),
        ("llama", True, "adapter"),
        ("granite", False, "logits_scaling=3"),
        ("phi", False, "bias"),
    ],
)
def test_a_model_whose_forward_is_verl_s_must_have_a_plain_head(monkeypatch, family, lora, message):
    from verl.models.transformers import dense_common, monkey_patch

    fastpref.verl.patch()
    expected = own_logprobs((model := tiny(family))(IDS).logits)
    monkeypatch.setattr(type(model), "forward", dense_common.forward_with_triton_backend)  # as for Qwen's VL models
    monkey_patch.apply_monkey_patch(model, use_fused_kernels=True, fused_kernels_backend="torch")
    model = with_lora(model, target_modules=["lm_head"]) if lora else model
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        assert_values(model(input_ids=IDS, temperature=1.0, return_dict=True).log_probs[:, :-1], expected)


def test_a_release_with_another_seam_is_refused_and_left_alone(monkeypatch):
    monkeypatch.setattr(kernel.LinearCrossEntropy, "forward", lambda ctx, hidden, weight, labels, softcap: None)
    with pytest.raises(ValueError, match=r"LinearCrossEntropy.*takes ctx, hidden, weight, labels, softcap"):
        fastpref.verl.patch()
    assert FusedLinearForPPO.forward is STOCK_FORWARD
    monkeypatch.delattr(chunked, "FusedLinearForPPO")
    with pytest.raises(ValueError, match="FusedLinearForPPO"):
        fastpref.verl.patch()


@pytest.mark.parametrize(("switch", "owner"), [("", "verl"), ("1", "fastpref")])
def test_the_plug_in_acts_only_when_turned_on(switch, owner):
    assert python("-c", OWNERS, FASTPREF_VERL=switch).stdout.split()[-2:] == [owner, owner]


def test_verl_cannot_hide_a_plug_in_that_fails():
    done = python("-c", "import verl", check=False, FASTPREF_VERL="yes")
    assert done.returncode == 1
    assert "Unknown FASTPREF_VERL 'yes'" in done.stderr


def test_inside_verl_s_engines_with_two_processes(tmp_path):
    done = torchrun(ROOT / "tests" / "ranks" / "verl_engine.py", tmp_path, FASTPREF_VERL="1")
    assert done.stdout.count("passed") == 2


def grpo_config(folder):
    """Nothing here is for fastpref's sake. It is verl's default but for the sizes, and for what needs a GPU."""
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}], "data_source": "sums"} for row in PAIRS]
    data = write_rows(folder / "rows.jsonl", [row | {"reward_model": {"ground_truth": ""}} for row in rows])
    engine = {"strategy": "fsdp2", "use_torch_compile": False}
    engine["fsdp_config"] = {"mixed_precision": {"param_dtype": "fp32"}, "use_torch_compile": False}
    engine["fsdp_config"] |= {"model_dtype": "fp32", "strategy": "fsdp2"}
    scoring = {"log_prob_micro_batch_size_per_gpu": 4}
    actor = {"ppo_mini_batch_size": 4, "ppo_micro_batch_size_per_gpu": 4, "use_kl_loss": True, "entropy_coeff": 0.1}
    rollout = {"name": "vllm", "n": 4, "agent": {"num_workers": 1}}
    sizes = {"train_batch_size": 4, "max_prompt_length": 64, "max_response_length": 8, "dataloader_num_workers": 0}
    steps = {"total_training_steps": 3, "n_gpus_per_node": 2, "val_before_train": False, "logger": ["file"]}
    cluster = {"address": "local", "num_cpus": 12, "num_gpus": 2, "object_store_memory": 2**27}
    return {
        "defaults": ["ppo_trainer", "_self_"],
        "algorithm": {"adv_estimator": "grpo"},
        "data": sizes | {"train_files": data, "val_files": data, "shuffle": False},
        "actor_rollout_ref": {
            "model": {"path": write_model(folder / "model"), "override_config": {"attn_implementation": "sdpa"}},
            "actor": actor | engine | {"optim": {"lr": 1e-3}},
            "ref": scoring | engine,
            "rollout": scoring | rollout | {"temperature": 0.7},
        },
        "reward": {
            "num_workers": 1,
            "custom_reward_function": {"path": str(ROOT / "tests/support/verl_on_a_cpu.py"), "name": "reward"},
        },
        "trainer": steps,
        "transfer_queue": {"backend": {"SimpleStorage": {"num_data_storage_units": 1}}},
        "ray_kwargs": {"ray_init": cluster | {"include_dashboard": False}},
    }


@pytest.mark.launcher
def test_its_command_with_two_workers_of_a_local_ray(tmp_path):
    def command(file):
        logs = f"+ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH={file}.jsonl"
        return [sys.executable, "-m", "verl.trainer.main_ppo", "-cd", file.removesuffix("run.yaml"), "-cn", "run", logs]

    stand_ins = {"VERL_USE_EXTERNAL_MODULES": "tests.support.verl_on_a_cpu", "VERL_ENGINE_DEVICE": "cuda"}
    stand_ins["CUDA_VISIBLE_DEVICES"] = "98,99"  # for Ray to hand out
    runs = frameworks.train_by_command(tmp_path, command, grpo_config(tmp_path), **stand_ins, **frameworks.LOCAL_RAY)
    stock, ours = (
        [json.loads(line)["data"] for line in (run.folder / "run.yaml.jsonl").read_bytes().splitlines()] for run in runs
    )
    assert runs[0].lines == []
    (line,) = runs[1].lines
    assert "and shares prefixes" in line
    # verl has removed the padding itself, so all of this saving is from sharing.
    assert [step.pop(f"actor/{COUNTS[0]}") < 0.8 * step.pop(f"actor/{COUNTS[1]}") for step in ours] == [True] * 3
    for own, true in zip(ours, stock, strict=True):
        steady = [
            name for name in true if name.startswith(("actor/", "critic/", "rollout_corr/")) and "perf" not in name
        ]
        assert own.keys() == true.keys()
        assert true["actor/grad_norm"] > 0
        assert {x: own[x] for x in steady} == pytest.approx({x: true[x] for x in steady}, rel=1e-3, abs=1e-5)
