"""Under `use_fused_kernels=True`, verl hands hidden states and the head to one of two functions. We replace both."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from fastpref._api.logprobs import token_stats
from fastpref._api.options import Options
from fastpref._common.checks import check_choice
from fastpref._common.types import TokenStats
from fastpref._engine.backends import BackendName

_CHUNKED = "verl.utils.experimental.torch_functional:FusedLinearForPPO"
_KERNEL = "verl.utils.kernel.linear_cross_entropy"
# A release that passed anything else to these would mean something that we do not compute.
_SEAMS = {
    f"{_CHUNKED}.forward": "self, hidden_states, vocab_weights, input_ids, temperature",
    f"{_KERNEL}:LinearCrossEntropy.forward": "ctx, hidden, weight, labels, temperature, reduction, dist_process_group",
}


def patch(*, workspace_mib: float = 640, backend: BackendName = "auto") -> None:
    """Serve both of verl's fused paths in this process, whichever `impl_backend` its configuration names.

    With `FASTPREF_VERL=1` in the environment, verl makes this call itself in every worker. Either way, it reaches these
    paths only under `use_fused_kernels=True`. Patching again replaces the options.

    Args:
        workspace_mib: the most scratch memory for one call, as in `token_logprobs`.
        backend: as in `token_logprobs`.

    Example:
        >>> patch(workspace_mib=256)  # doctest: +SKIP
    """
    Options(workspace_mib=workspace_mib, backend=backend)
    _check_seams()
    stats = partial(_stats, {"workspace_mib": workspace_mib, "backend": backend})

    def forward(
        self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        found = stats(hidden_states, vocab_weights, input_ids, temperature=temperature)
        return found.logprobs, found.entropy

    resolve_name(_CHUNKED).forward = forward
    previous, ours = resolve_name(f"{_KERNEL}:linear_cross_entropy"), partial(_linear_cross_entropy, stats)
    for name, module in list(sys.modules.items()):  # verl's Megatron modules import the function by name
        if name.startswith("verl.") and vars(module).get("linear_cross_entropy") is previous:
            vars(module)["linear_cross_entropy"] = ours


def _check_seams() -> None:
    version = resolve_name("verl:__version__")
    for name, parameters in _SEAMS.items():
        problem = f"fastpref.verl needs {name}({parameters}), as in verl 0.9.1, and verl {version} does not have that."
        try:
            found = ", ".join(inspect.signature(resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"{problem} ({error})") from error
        if found != parameters:
            raise ValueError(f"{problem} It takes {found}.")


def _stats(options: dict[str, Any], hidden: Tensor, weight: Tensor, labels: Tensor, **others: Any) -> TokenStats:
    if isinstance(weight, DTensor):
        raise ValueError(
            "verl passed a head that is still sharded. Under strategy=fsdp2 it makes an untied head a unit of its own, "
            "which its fused forward never gathers. Use strategy=fsdp, or turn use_fused_kernels off."
        )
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
