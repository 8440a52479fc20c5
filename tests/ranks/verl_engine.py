"""Run by test_verl.py in two processes, with the plug-in turned on: verl's FSDP engine, and its Megatron head."""

import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.plugin.platform import set_platform

import fastpref
import fastpref.verl
from fastpref._tools.tiny import byte_tokenizer
from tests.support.helpers import assert_gradient, assert_values, problem
from tests.support.models import tiny
from tests.support.verl_on_a_cpu import Processor

PROMPT, RESPONSE = 40, 6


def on_a_cpu(self, module, start=FullyShardedDataParallel.__init__, **options):
    """The first FSDP sends its initial weights only between GPUs. Here every rank has loaded them."""
    start(self, module, **options | {"sync_module_states": False, "device_id": torch.device("cpu")})


def rollouts():
    """Prompts padded on the left and responses on the right, as verl's trainer hands them over."""
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.utils.padding import left_right_2_no_padding

    torch.manual_seed(dist.get_rank())
    ids, columns = torch.randint(2, 258, (4, PROMPT + RESPONSE)), torch.arange(PROMPT + RESPONSE)
    ids[1::2, :PROMPT] = ids[0::2, :PROMPT]
    mask = (
        (columns >= torch.tensor([[0], [0], [3], [3]])) & (columns < PROMPT + torch.tensor([[6], [2], [4], [5]]))
    ).long()
    fields = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    fields |= {"prompts": ids[:, :PROMPT], "responses": ids[:, PROMPT:], "response_mask": mask[:, PROMPT:]}
    fields |= {"old_log_probs": torch.randn(4, RESPONSE) / 10 - 5.5, "advantages": torch.randn(4, RESPONSE)}
    data = left_right_2_no_padding(TensorDict(fields, batch_size=4))
    assign_non_tensor(data, temperature=0.6, calculate_entropy=True, global_batch_size=8)
    assign_non_tensor(data, use_dynamic_bsz=False, micro_batch_size_per_gpu=2)
    return data


def train(folder, *, pack=None, fused=False, unpadded=True, strategy="fsdp2", **model_options):
    """Two PPO steps with an entropy bonus: the logs and the last gradients. Without `pack`, verl runs as stock."""
    from verl.models.transformers import monkey_patch
    from verl.trainer.config import CheckpointConfig
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers import config
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
    from verl.workers.utils.losses import ppo_loss

    switches = {"use_remove_padding": unpadded, "use_fused_kernels": fused}
    model = config.HFModelConfig(
        path=folder,
        override_config={"attn_implementation": "eager"},
        fused_kernel_options={"impl_backend": "torch"},
        **model_options,
        **switches,
    )
    sharding = config.FSDPEngineConfig(
        strategy=strategy, mixed_precision={"param_dtype": "fp32"}, use_torch_compile=False
    )
    engine = FSDPEngineWithLMHead(model, sharding, config.FSDPOptimizerConfig(lr=1e-3), CheckpointConfig())
    actor = config.ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.1)
    fastpref.verl.patch(pack=pack or False)
    attach, logs = monkey_patch.patch_forward_with_backends, {}
    with mock.patch.object(monkey_patch, "patch_forward_with_backends", attach.args[0] if pack is None else attach):
        engine.initialize()
    for _ in range(2):
        assign_non_tensor(data := rollouts(), **switches)
        output = engine.train_batch(data, partial(ppo_loss, actor))
        for name, values in (output["metrics"] | {"loss": output["loss"]}).items():
            logs.setdefault(name, []).extend(torch.tensor(getattr(values, "values", values)).flatten().tolist())
    grads = (each.grad for each in engine.module.parameters() if each.requires_grad)
    return logs, [each.full_tensor() if strategy == "fsdp2" else each for each in grads]


def fsdp_engine(folder, family, variants, changes=(), **common):
    if dist.get_rank() == 0:
        tiny(family, vocab_size=258, **dict(changes)).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(0)
    true_logs, true_grads = train(folder, unpadded=False, **common)
    assert {"loss", "actor/pg_loss", "actor/entropy_loss", "actor/ppo_kl"} <= true_logs.keys()
    for options in variants:
        torch.manual_seed(0)
        logs, grads = train(folder, **options, **common)
        fed, padded = (sum(logs.pop(f"fastpref/tokens_{name}", [])) for name in ("fed", "padded"))
        assert fed == 2 * (40 + 37 + 17) if options["pack"] else fed == padded
        assert logs.keys() == true_logs.keys()
        for name, values in logs.items():
            assert_values(torch.tensor(values), true_logs[name], 1e-4)
        for grad, true_grad in zip(grads, true_grads, strict=True):
            assert_gradient(grad, true_grad, 1e-3)


def megatron_head():
    """Each rank has half of the head's rows and half of the sequence."""
    from megatron.core import parallel_state
    from verl.models.mcore import model_forward_fused as fused

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    hidden, weight, labels = problem(8, 1)
    upstream = [torch.randn(8), torch.randn(8)]
    halves = [each.detach().chunk(2)[dist.get_rank()].requires_grad_() for each in (hidden, weight)]
    with mock.patch.object(torch.cuda, "current_device", return_value="cpu"):
        output = fused.fused_output_processor(
            hidden_states=halves[0],
            output_layer=None,
            output_weight=halves[1],
            labels=labels.T,
            context=fused.FusedOutputProcessorContext(temperature=0.6),
            config=mock.Mock(sequence_parallel=True, config_logger_dir=""),
        )
        grads = torch.autograd.grad([output.log_probs, output.entropy], halves, upstream)
    with pytest.raises(ValueError, match=r"final_logit_softcapping=30\.0"):
        fused.fused_output_processor(output_layer=None, config=mock.Mock(final_logit_softcapping=30.0))
    core = mock.Mock(output_layer=None, config=mock.Mock(tensor_model_parallel_size=2, sequence_parallel=False))
    with mock.patch.object(fused, "_get_patching_model", lambda model: model):
        with pytest.raises(ValueError, match="sequence_parallel=True"):
            fused.patch_fused_forward(core)
        core.output_layer = torch.nn.Linear(2, 2)
        with pytest.raises(ValueError, match="a bias"):
            fused.patch_fused_forward(core)
    true = fastpref.reference.token_stats(hidden[:, 0], weight, labels[:, 0], temperature=0.6)
    assert_values(output.log_probs, true.logprobs)
    assert_values(output.entropy, true.entropy)
    true_grads = torch.autograd.grad([true.logprobs, true.entropy], [hidden, weight], upstream)
    for grad, true_grad in zip(grads, true_grads, strict=True):
        assert_gradient(grad, true_grad.chunk(2)[dist.get_rank()])


if __name__ == "__main__":
    vars(torch.jit).setdefault("script", lambda function: function)  # Megatron names it, and PyTorch has dropped it
    set_platform(Processor())
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    folder, packed = sys.argv[1], {"pack": "auto"}
    fsdp_engine(f"{folder}/softcap", "gemma2", [packed, {"pack": False, "fused": True}, packed | {"unpadded": False}])
    fsdp_engine(f"{folder}/scale", "granite", [packed | {"fused": True}], {"tie_word_embeddings": False})
    fsdp_engine(f"{folder}/bias", "phi", [packed], lora_rank=2, target_modules=["q_proj"])
    with mock.patch("verl.workers.engine.fsdp.transformer_impl.FSDP.__init__", on_a_cpu):
        first = {"changes": {"tie_word_embeddings": True}, "strategy": "fsdp"}
        fsdp_engine(f"{folder}/first", "llama", [packed], **first)
        first |= {"lora_rank": 2, "target_modules": ["lm_head"]}  # whose weights cannot be read, so it takes logits
        fsdp_engine(f"{folder}/head", "llama", [{"pack": False, "fused": True}], **first)
    megatron_head()
    print("passed", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
