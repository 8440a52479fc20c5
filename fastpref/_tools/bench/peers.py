"""Each contender's ways to do a job, by the name of their settings. All are tried, and the fastest one is reported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastpref._engine import backends
from fastpref._tools.bench import gpu_peers
from fastpref._tools.bench.jobs import Job, Scores, Tokens, Unsupported, composed, full_logits, fused
from fastpref._tools.bench.work import Work

Contender = Callable[[Work, torch.device], dict[str, Job]]


def ours(backend: str, work: Work, device: torch.device) -> dict[str, Job]:
    """fastpref's one way, named after the backend that runs. Loading that also builds it, outside the timed calls."""
    if work.job == "reward":
        return {"": fused(work)}
    multiply_adds = work.tokens * work.vocab_size * work.hidden_size
    module: Any = backends.load(backend, device, getattr(torch, work.dtype), multiply_adds)
    return {module.__name__.rpartition(".")[2].replace("_", " "): fused(work, backend)}


def _plain(work: Work, device: torch.device) -> dict[str, Job]:
    return {way: composed(work, partial(scorer, work.softcap)) for way, scorer in _scorers(work, full_logits).items()}


def _compiled(work: Work, device: torch.device) -> dict[str, Job]:
    torch.compiler.reset()  # past a few shapes it would stop compiling
    if work.job == "reward":
        return {"": torch.compile(_plain(work, device)[""], dynamic=False)}
    scorers = {way: torch.compile(scorer, dynamic=False) for way, scorer in _scorers(work, _cross_entropy).items()}
    return {way: composed(work, partial(scorer, work.softcap)) for way, scorer in scorers.items()}


def _scorers(work: Work, whole: Callable[..., Scores]) -> dict[str, Callable[..., Scores]]:
    if work.job == "replay" and not work.statistics:
        return {"full logits": whole, "gathered rows": _gathered_rows}
    return {"": whole}


def _cross_entropy(softcap: float | None, tokens: Tokens) -> Scores:
    """`full_logits`, in the form that compiles best where it applies."""
    if softcap or tokens.entropy or tokens.ids is not None or tokens.support is not None or tokens.top or tokens.kind:
        return full_logits(softcap, tokens)
    logits = (tokens.hidden @ tokens.weight.T).float()
    return -torch.nn.functional.cross_entropy(logits, tokens.labels, reduction="none"), None


def _gathered_rows(softcap: float | None, tokens: Tokens) -> Scores:
    assert tokens.support is not None
    logits = (torch.embedding(tokens.weight, tokens.support) @ tokens.hidden[..., None])[..., 0].float()
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    return (logits.log_softmax(1) * (tokens.support == tokens.labels[:, None])).sum(1), None


def _trl(work: Work, device: torch.device) -> dict[str, Job]:
    if work.divergence:
        widths = (32_768, 65_536) if device.type == "cuda" else (512, 2048)  # on a CPU, page faults swamp wider ones
        return {f"chunks of {each}": composed(work, partial(_trl_divergence, work.softcap, each)) for each in widths}
    from trl.kernels import ChunkedLogProbFunction

    def scorer(chunk: int, tokens: Tokens) -> Scores:
        settings = (1.0, chunk, work.softcap, 1.0, ("entropy",) if tokens.entropy else ())
        ids = (tokens.support, tokens.ids) if work.ids else ()
        found = ChunkedLogProbFunction.apply(tokens.hidden, tokens.weight, None, tokens.labels, *settings, *ids)
        return found[0 if tokens.ids is None else -1], found[1]

    sizes = (32_768, 65_536) if device.type == "cuda" else (512, 2048, 32_768)  # its trainers use 32,768
    chunks = sorted({min(size, work.vocab_size) for size in sizes})
    return {f"chunks of {chunk}": composed(work, partial(scorer, chunk)) for chunk in chunks}


def _trl_divergence(softcap: float | None, chunk: int, tokens: Tokens) -> Scores:
    from trl.kernels import chunked_divergence

    chunked_divergence.VOCAB_CHUNK_SIZE = chunk  # it has no argument for this, and backward reads it too
    heads = tokens.hidden, tokens.weight, None, tokens.ref_hidden, tokens.ref_weight, None
    beta = 0.5 if tokens.kind == "jsd" else 1.0
    return chunked_divergence.ChunkedDivergenceFunction.apply(*heads, beta, 1.0, 1.0, softcap, 1.0, softcap)[0], None


def _torch_linear_cross_entropy(work: Work, device: torch.device) -> dict[str, Job]:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Unsupported(f"not in torch {torch.__version__}")
    loss = partial(torch.nn.functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    ways = {"chunked": composed(work, lambda tokens: (-loss(*tokens[:3], reduction="none"), None))}
    if work.job == "sft":
        ways["mean loss"] = lambda batch: loss(batch.hidden.flatten(0, 1), batch.weight, batch.labels.flatten())
    return ways


def _offering(ways: Contender, *offers: str, cpu: bool = False) -> Contender:
    """A peer that has only these of `Work.needs`."""

    def contender(work: Work, device: torch.device) -> dict[str, Job]:
        if device.type == "cpu" and not cpu:
            raise Unsupported("needs a GPU")
        if lacking := [need for need in work.needs if need not in offers]:
            raise Unsupported(f"has no {lacking[0]}")
        return ways(work, device)

    return contender


PEERS: dict[str, Contender] = {
    "plain": _plain,
    "compile": _compiled,
    "trl": _offering(_trl, "softcap", "entropy", "ids", "support", "divergence", cpu=True),
    "liger": _offering(gpu_peers.liger, "entropy", "ids", "divergence"),
    "liger-cute": _offering(gpu_peers.liger_cute, "entropy"),
    "quack": _offering(gpu_peers.quack),
    "cce": _offering(gpu_peers.cut_cross_entropy, "softcap"),
    "verl": _offering(gpu_peers.verl, "entropy"),
    "torch-lce": _offering(_torch_linear_cross_entropy, cpu=True),
}
FULL_LOGITS = ("plain", "compile")
