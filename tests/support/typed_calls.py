"""Read by mypy in test_typing.py, and never run. Each ignore names an error that mypy must find on its line."""

from typing import Any, assert_type

from torch import Tensor, nn

import fastpref


def right(hidden: Tensor, weight: Tensor, ids: Tensor, logps: Tensor, model: nn.Module, trainer: Any) -> None:
    assert_type(fastpref.token_logprobs(hidden, weight, ids, temperature=0.6, backend="cpu"), Tensor)
    assert_type(fastpref.token_stats(hidden, weight, ids, softcap=30.0).entropy, Tensor)
    assert_type(fastpref.sequence_logprobs(hidden, weight, ids, reduction="mean"), Tensor)
    assert_type(fastpref.linear_loss(hidden, weight, ids, lambda logprobs: -logprobs.sum()).loss, Tensor)
    ref = fastpref.ReferenceHead(hidden, weight)
    assert_type(fastpref.linear_divergence_loss(hidden, weight, ids, ref, lambda t: t.divergence.sum()).loss, Tensor)
    assert_type(fastpref.topk_logprobs(hidden, weight, 8, temperature=0.6).ids, Tensor)
    assert_type(fastpref.dpo_loss(logps, logps, logps, logps, loss_type="sigmoid", beta=0.1).loss, Tensor)
    assert_type(fastpref.dpo_loss(logps, logps, logps, logps, loss_type=["sigmoid", "hinge"]).loss, Tensor)
    assert_type(fastpref.hf.model_logprobs(model, ids, ids, temperature=0.6, pixel_values=hidden), Tensor)
    assert_type(fastpref.hf.pair_logprobs(model, [[1]], [[2]], [[3]], backend="torch"), tuple[Tensor, Tensor])
    assert_type(fastpref.openrlhf.patch(model, pack=True), nn.Module)
    fastpref.trl.patch(trainer, pack=True, workspace_mib=256)
    fastpref.verl.patch(backend="triton")


def wrong(hidden: Tensor, weight: Tensor, ids: Tensor, logps: Tensor, model: nn.Module, trainer: Any) -> None:
    fastpref.token_logprbs(hidden, weight, ids)  # type: ignore[attr-defined]
    fastpref.hf.model_logprbs(model, ids, ids)  # type: ignore[attr-defined]

    fastpref.token_stats(hidden, weight, ids, temprature=0.6)  # type: ignore[call-arg]
    fastpref.linear_dpo_loss(hidden, weight, ids, bta=0.1)  # type: ignore[call-arg]
    fastpref.hf.model_logprobs(model, ids, ids, temprature=0.6)  # type: ignore[call-arg]
    fastpref.hf.pair_logprobs(model, [[1]], [[2]], [[3]], temprature=0.6)  # type: ignore[call-arg]
    fastpref.trl.patch(trainer, pakc=True)  # type: ignore[call-arg]
    fastpref.openrlhf.patch(model, pakc=True)  # type: ignore[call-arg]

    fastpref.dpo_loss(logps, logps, loss_type="sigmod")  # type: ignore[arg-type]
    fastpref.dpo_loss(logps, logps, reduction="avg")  # type: ignore[arg-type]
    fastpref.linear_dpo_loss(hidden, weight, ids, loss_type="sigmod")  # type: ignore[arg-type]
    fastpref.sequence_logprobs(hidden, weight, ids, reduction="avg")  # type: ignore[arg-type]
    fastpref.token_divergence(hidden, weight, ids, fastpref.ReferenceHead(hidden, weight), kind="kl")  # type: ignore[arg-type]
    fastpref.token_logprobs(hidden, weight, ids, backend="tritn")  # type: ignore[arg-type]
    fastpref.trl.patch(trainer, backend="tritn")  # type: ignore[arg-type]
