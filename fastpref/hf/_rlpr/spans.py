"""The probability of a span of text: its tokens are found by character offsets, and scored in packed batches."""

import warnings
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._losses.rlpr_rewards import probability_reward
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.batch import PackedBatch
from fastpref.hf._packing.collate import within_budget
from fastpref.hf._packing.logprobs import score_packed
from fastpref.hf._rlpr.tags import AnswerSpan


class _Span(NamedTuple):
    place: int  # in the flattened result
    tokens: list[int]  # up to the span's last, since later ones change nothing
    first: int


class SpanScorer(NamedTuple):
    handle: ModelHandle
    tokenizer: Any
    temperature: float
    aggregation: str
    max_length: int | None
    batch_tokens: int
    synchronize: bool

    def probabilities(self, passages: list[list[AnswerSpan | None]]) -> tuple[Tensor, Tensor]:
        """Each passage's probability, and whether it was too long. Those in a row share their common beginning."""
        shape = len(passages), len(passages[0]) if passages else 0
        probability, too_long = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
        groups: list[list[_Span]] = []
        for row, own in enumerate(passages):
            spans = []
            for place, passage in enumerate(own, row * shape[1]):
                if passage is None or passage.start == passage.stop:
                    continue
                tokens, inside = self._tokenize(passage)
                if self.max_length is not None and len(tokens) > self.max_length:
                    too_long.view(-1)[place] = True
                elif inside:
                    spans.append(_Span(place, tokens[: inside[-1] + 1], inside[0]))
            groups += self._split(spans)
        if count := int(too_long.sum()):
            warnings.warn(
                f"{count} of the sequences exceed max_length={self.max_length}, and get probability 0.", stacklevel=3
            )

        sizes = [sum(len(span.tokens) for span in group) - (len(group) - 1) * _shared(group) for group in groups]
        batches = [[groups[i] for i in run] for run in within_budget(range(len(groups)), sizes, self.batch_tokens)]
        idle = self._most_over_ranks(len(batches)) - len(batches)
        with self.handle.evaluating():
            for batch in batches:
                probability.view(-1)[[span.place for group in batch for span in group]] = self._run(batch)
            for _ in range(idle):
                self._run([[_Span(0, [0, 0], 1)]])
        return probability, too_long

    def _tokenize(self, passage: AnswerSpan) -> tuple[list[int], list[int]]:
        """All tokens, and the indices of those that overlap the span. Nothing predicts the very first."""
        found = self.tokenizer(passage.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = enumerate(found["offset_mapping"])
        return found["input_ids"], [
            i for i, (start, stop) in offsets if i and start < passage.stop and stop > passage.start
        ]

    def _split(self, spans: list[_Span]) -> list[list[_Span]]:
        """Parts of a row that fit a batch, each with its own copy of the common beginning."""
        if (shared := _shared(spans)) == 0:
            return [[span] for span in spans]
        runs = within_budget(
            range(len(spans)), [len(span.tokens) - shared for span in spans], self.batch_tokens - shared
        )
        return [[spans[index] for index in run] for run in runs]

    def _run(self, groups: list[list[_Span]]) -> Tensor:
        prompts, rests, wanted = [], [], []
        for group in groups:
            shared = _shared(group)
            prompts.append(group[0].tokens[:shared])
            rests.append([span.tokens[shared:] for span in group])
            wanted += [np.arange(shared, len(span.tokens)) >= span.first for span in group]
        batch, options = PackedBatch(prompts, rests), {"temperature": self.temperature}
        scored = score_packed(self.handle, batch, options, stats=False, wanted=np.concatenate(wanted).nonzero()[0])
        counts = torch.tensor([int(own.sum()) for own in wanted])
        mask = torch.arange(int(counts.max())) < counts[:, None]
        logprobs = torch.zeros(mask.shape).masked_scatter(mask, scored.values[0].float().cpu())
        return probability_reward(logprobs, mask, aggregation=self.aggregation)

    def _most_over_ranks(self, count: int) -> int:
        if not self.synchronize:
            return count
        counts = [0] * dist.get_world_size()
        dist.all_gather_object(counts, count)
        return max(counts)


def _shared(spans: list[_Span]) -> int:
    """Each text is tokenized afresh, so the common tokens may end before or after the prompt's characters do."""
    return len(commonprefix([span.tokens[: span.first] for span in spans]))  # noqa: RUF071  (lists, not paths)
