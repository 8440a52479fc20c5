"""A Transformers model's own logits against the fused head, and its one-by-one passes against packed pairs."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from fastpref import hf
from fastpref._engine.backends import BackendName
from fastpref._tools.verify.accuracy import Finding, compare_gradients, compare_values
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._tree.known import describe, transform_of

Outcome = tuple[list[Finding], str]
_LENGTHS = ((7, 9, 4), (1, 5, 12), (11, 3, 0))  # of each prompt and its two completions
# In 16 bits two largest rounding errors are compared. Over fewer tokens, chance alone can double one of them.
_NARROW_LENGTHS = ((7, 41, 29), (1, 23, 48), (11, 35, 0))


def load(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    has_text_head = type(transformers.AutoConfig.from_pretrained(name)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if has_text_head else transformers.AutoModelForImageTextToText
    return kind.from_pretrained(name, dtype=dtype).to(device).eval()


def check_head(model: Any, backend: BackendName = "auto", seed: int = 0, **inputs: Any) -> Outcome:
    """`inputs` are the model's own, by default random text with a prompt and some padding."""
    ids = inputs.pop("input_ids") if "input_ids" in inputs else _text(model, seed, 2 * 12).view(2, 12)
    mask = torch.ones_like(ids)
    mask[-1, -3:] = 0
    labels = ids.masked_fill((mask == 0) | (torch.arange(ids.shape[1], device=ids.device) < 3), -100)

    def own(model: Any) -> Tensor:
        return _own_logprobs(model(input_ids=ids, attention_mask=mask, use_cache=False, **inputs).logits, labels)

    findings = _compare(
        model, own, lambda: hf.model_logprobs(model, ids, labels, mask, backend=backend, **inputs), 2e-4
    )
    vocab_size, scale, softcap = transform_of(ModelHandle.of(model))
    return findings, f"V={vocab_size}, scale {scale:g}, softcap {softcap and round(softcap, 4)}"


def check_packing(model: Any, backend: BackendName = "auto", seed: int = 0, lengths: Any = None) -> Outcome:
    lengths = lengths or (_NARROW_LENGTHS if model.dtype.itemsize == 2 else _LENGTHS)
    handle, sizes = ModelHandle.of(model), [size for row in lengths for size in row]
    parts = _text(model, seed, sum(sizes)).split(sizes)
    note = describe(handle)
    batch = hf.pack_pairs(parts[0::3], parts[1::3], parts[2::3])

    def one_by_one(model: Any) -> Tensor:
        found = []
        for first in range(0, len(parts), 3):
            for completion in parts[first + 1 : first + 3]:
                ids = torch.cat([parts[first], completion])[None]
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
                found.append(_own_logprobs(logits, ids)[0, len(parts[first]) - 1 :])
        return torch.nn.utils.rnn.pad_sequence(found, batch_first=True)

    findings = _compare(model, one_by_one, lambda: hf.group_logprobs(model, batch, backend=backend), 1e-4)
    return findings, note


CHECKS: dict[str, Callable[..., Outcome]] = {"fused head": check_head, "packed pairs": check_packing}


def _text(model: Any, seed: int, count: int) -> Tensor:
    """Tokens from the middle of the vocabulary, since special ones lie at its ends."""
    handle, generator = ModelHandle.of(model), torch.Generator().manual_seed(seed)
    vocab_size = transform_of(handle).vocab_size
    return torch.randint(vocab_size // 8, vocab_size // 2, (count,), generator=generator).to(handle.device)


def _own_logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits[:, :-1].double().mT, labels[:, 1:], reduction="none")


def _compare(model: Any, own: Callable[[Any], Tensor], fused: Callable[[], Tensor], tolerance: float) -> list[Finding]:
    """In 16 bits the truth is the same model in float32, and we may be twice as far from it as the model itself is."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def run(values: Tensor) -> tuple[Tensor, Tensor]:
        uneven = torch.arange(values.numel(), device=values.device).view_as(values).sin() + 0.5
        grads = torch.autograd.grad((values * uneven).sum(), weights, materialize_grads=True)
        return values.detach(), torch.cat([grad.flatten().float() for grad in grads])

    def errors(found: tuple[Tensor, Tensor], tolerances: tuple[float, float]) -> list[Finding]:
        values = compare_values("logprobs", found[0], truth[0], tolerances[0])
        return [values, compare_gradients("all gradients", found[1], truth[1], tolerances[1])]

    ours, truth = run(fused()), run(own(model))
    narrow = [(weight, weight.data) for weight in model.parameters() if weight.element_size() == 2]
    if not narrow:
        return errors(ours, (tolerance, 1e-3))
    plain = truth
    try:
        for weight, data in narrow:
            weight.data = data.float()
        truth = run(own(model))
    finally:
        for weight, data in narrow:
            weight.data = data
    values, gradients = errors(plain, (1, 1))
    return errors(ours, (2 * values.error + tolerance, 2 * gradients.error + 1e-3))
