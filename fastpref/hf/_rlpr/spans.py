"""The probability of a span of text after a prompt, in forward passes over prefix trees of a bounded size."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastpref._losses.options import ProbabilityAggregation
from fastpref._losses.rlpr_rewards import probability_reward
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import gathers_weights
from fastpref.hf._rlpr.text import AnswerSpan, TokenizedPrompt
from fastpref.hf._scoring.heads import score_sequences
from fastpref.hf._scoring.plan import batches_within
from fastpref.hf._tree.carry import Step


class SpanScorer(NamedTuple):
    """Pickled scorers hold these fields by position."""

    handle: ModelHandle
    tokenizer: Any
    temperature: float
    aggregation: ProbabilityAggregation
    max_length: int | None
    batch_tokens: int
    synchronize: bool

    def probabilities(
        self,
        spans: Sequence[tuple[TokenizedPrompt, AnswerSpan | None]],
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> tuple[Tensor, Tensor]:
        """Each span's probability, and whether its sequence was too long. A span that is not scored gets 0.

        The passes run within `around()`, if there are any.
        """
        probability, too_long = torch.zeros(len(spans), dtype=torch.float32), torch.zeros(len(spans), dtype=torch.bool)
        places, sequences, firsts = [], [], []
        for place, (prompt, span) in enumerate(spans):
            if span is None or span.start == span.stop:
                continue
            tokens, inside = prompt.followed_by(self.tokenizer, span)
            if self.max_length is not None and len(tokens) > self.max_length:
                too_long[place] = True
            elif inside:
                places.append(place)
                sequences.append(tokens[: inside[-1] + 1])  # later tokens change nothing
                firsts.append(inside[0])
        if count := int(too_long.sum()):
            warnings.warn(
                f"{count} of the sequences exceed max_length={self.max_length}, and get probability 0.", stacklevel=3
            )

        def score(batch: list[int]) -> None:
            found = self._score([sequences[i] for i in batch] or [[0, 0]], [firsts[i] for i in batch] or [1])
            probability[[places[i] for i in batch]] = found[: len(batch)]

        in_batches(self.handle, sequences, self.batch_tokens, score, around, always=self.synchronize)
        return probability, too_long

    def _score(self, sequences: list[list[int]], firsts: list[int]) -> Tensor:
        options = {"temperature": self.temperature}
        scored = self.handle.evaluate(lambda: score_sequences(self.handle, sequences, firsts, options, stats=False))
        lengths = [len(tokens) - first for tokens, first in zip(sequences, firsts, strict=True)]
        logprobs = pad_sequence(list(scored.values[0].float().cpu().split(lengths)), batch_first=True)
        mask = torch.arange(logprobs.shape[1]) < torch.tensor(lengths)[:, None]
        return probability_reward(logprobs, mask, aggregation=self.aggregation)


def in_batches(
    handle: ModelHandle,
    sequences: list[list[int]],
    max_tokens: int,
    score: Callable[[list[int]], None],
    around: Callable[[], AbstractContextManager[None]] = nullcontext,
    *,
    always: bool = False,
) -> None:
    """Call `score` with the indices of each batch. They carry their prefixes, and run within `around()`.

    Empty batches follow until all ranks of a sharded model have had as many. Each needs a pass.
    """
    batches = batches_within(handle, sequences, max_tokens)
    if always or gathers_weights(handle.root or handle.core):
        dist.all_gather_object(counts := [0] * dist.get_world_size(), len(batches))
        batches += [[]] * (max(counts) - len(batches))
    with around() if batches else nullcontext():
        Step([[np.array(sequences[i]) for i in batch] for batch in batches]).run(lambda index: score(batches[index]))
