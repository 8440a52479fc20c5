"""verl's two fused functions, which get only hidden states and a weight. Megatron's engine has no other way to us."""

import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from fastpref._api.logprobs import token_stats
from fastpref._common.checks import check_choice
from fastpref._common.types import TokenStats
from fastpref._trainers.report import served
from fastpref._trainers.seams import check_seam

RELEASE = "verl 0.9.1"
_CHANGES_LOGITS = re.compile(r"final_logit_softcapping|logits?_(soft_cap|scal\w+)|(lm_head|output)_mult(iplier)?$")


def serve_functions(options: dict[str, Any]) -> None:
    try:
        chunked = import_module("verl.utils.experimental.torch_functional").FusedLinearForPPO
        kernel = import_module("verl.utils.kernel.linear_cross_entropy")
        function, previous = kernel.LinearCrossEntropy, kernel.linear_cross_entropy
    except (ImportError, AttributeError) as error:
        raise ValueError(f"fastpref needs the fused functions of {RELEASE}: {error}.") from error
    check_seam(chunked, "forward", "self, hidden_states, vocab_weights, input_ids, temperature", RELEASE)
    check_seam(function, "forward", "ctx, hidden, weight, labels, temperature, reduction, dist_process_group", RELEASE)
    stats = partial(_stats, dict(options))

    def forward(
        self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        found = stats(hidden_states, vocab_weights, input_ids, temperature=temperature)
        return found.logprobs, found.entropy

    chunked.forward, ours = forward, partial(_linear_cross_entropy, stats)
    for name, module in list(sys.modules.items()):  # verl's Megatron modules import the function by name
        if name.startswith("verl.") and vars(module).get("linear_cross_entropy") is previous:
            vars(module)["linear_cross_entropy"] = ours


def guard_megatron(fused: Any) -> None:
    """Its two ways to the fused function are the last places where the head is known."""
    install, process = fused.patch_fused_forward, fused.fused_output_processor

    @wraps(install)
    def checked_install(model: Any) -> None:
        if (core := fused._get_patching_model(model)) is not None:
            check_plain(getattr(core, "output_layer", None), core.config)
            if core.config.tensor_model_parallel_size > 1 and not core.config.sequence_parallel:
                raise ValueError(
                    "verl's fused path leaves it to sequence parallelism to sum the hidden gradient over the head's "
                    "ranks. Set sequence_parallel=True, or use_fused_kernels=False."
                )
        install(model)

    @wraps(process)
    def checked_process(**arguments: Any) -> Any:
        check_plain(arguments["output_layer"], arguments["config"])
        return process(**arguments)

    fused.patch_fused_forward, fused.fused_output_processor = checked_install, checked_process


def check_plain(head: nn.Module | None, config: Any) -> None:
    """Where only hidden states and a weight reach us, the logits must be their product."""
    numbers = ((name, x) for name, x in vars(config).items() if isinstance(x, Real) and x not in (0, 1))
    found = [f"{name}={x}" for name, x in numbers if _CHANGES_LOGITS.search(name)]
    if head is not None:
        found += ["a bias"] if isinstance(getattr(head, "bias", None), Tensor) else []
        if not type(head).forward.__module__.startswith(("torch.nn.", "megatron.core.")) or any(head.children()):
            found.append(f"an adapter or a forward of its own ({type(head).__name__})")
    if found:
        raise ValueError(
            f"This model's head has {' and '.join(found)}, which verl's fused path for it would leave out of the "
            "log-probs. Set use_fused_kernels=False."
        )


def _stats(options: dict[str, Any], hidden: Tensor, weight: Tensor, labels: Tensor, **others: Any) -> TokenStats:
    if isinstance(weight, DTensor):
        raise ValueError(
            "verl passed a head that is still sharded. Under strategy=fsdp2 it makes an untied head a unit of its own, "
            "which its fused forward never gathers. Use strategy=fsdp, or turn use_fused_kernels off."
        )
    served()
    found = token_stats(hidden, weight, labels, **options, **others)
    if found.entropy.requires_grad:  # verl does not say whether it has an entropy bonus, so the first backward tells us
        found.entropy.register_hook(lambda grad: None if grad is None else options.update(entropy_grad=True))
    return found


def _linear_cross_entropy(
    stats: Callable[..., TokenStats],
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """The Triton path's contract: flat results, and a reduction that applies to the log-probs alone.

    Megatron passes states as `[s, 1, h]` and labels as `[1, s]`. It sums the hidden gradient over the group itself, in
    the backward of its sequence-parallel gather.
    """
    check_choice("reduction", reduction := reduction.lower(), ("none", "sum", "mean"))
    split = {} if dist_process_group is None else {"process_group": dist_process_group, "reduce_hidden_grad": False}
    logprobs, entropy, *_ = stats(hidden.flatten(0, -2), weight, labels.flatten(), temperature=temperature, **split)
    if reduction != "none":
        logprobs = logprobs.sum() if reduction == "sum" else logprobs.mean()
    return logprobs, entropy
