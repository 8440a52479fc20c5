"""A prompt as the policy's tokens, and text tokenized after it in a way that leaves those tokens as they are."""

import hashlib
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastpref.hf._rlpr.tags import AnswerSpan

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor
_ENDING = 200  # characters of a prompt: more than enough for its last tags, and for the tokenizer's context


class TokenizedPrompt(NamedTuple):
    ids: list[int]
    text: str
    text_gives_ids: bool = True

    @classmethod
    def of(cls, tokenizer: Any, prompt: Prompt, template_kwargs: Mapping[str, Any]) -> "TokenizedPrompt":
        if isinstance(prompt, str):
            return cls(_encode_text(tokenizer, prompt), prompt)
        items: Any = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
        if all(isinstance(item, numbers.Integral) for item in items):
            ids = [int(item) for item in items]
            if not 0 <= min(ids) <= max(ids) < len(tokenizer):
                raise ValueError(
                    f"A prompt's token ids must be in [0, {len(tokenizer)}), got {min(ids)} to {max(ids)}."
                )
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            return cls(ids, text, ids == _encode(tokenizer, text))
        if not all(isinstance(item, Mapping) for item in items):
            raise TypeError(
                f"A prompt must be text, a list of chat messages or a list of token ids, got {items!r:.80}."
            )
        text = tokenizer.apply_chat_template(list(items), add_generation_prompt=True, tokenize=False, **template_kwargs)
        return cls(_encode(tokenizer, text), text)

    @property
    def ending(self) -> str:
        return self.text[-_ENDING:]

    def key(self, reference: str) -> str:
        """Under which a saved state holds this prompt's baseline."""
        prompt = self.text if self.text_gives_ids else self.ids
        return hashlib.sha256(json.dumps([prompt, reference]).encode()).hexdigest()

    def followed_by(self, tokenizer: Any, span: AnswerSpan) -> tuple[list[int], list[int]]:
        """The prompt's tokens and then the text's, and the indices of those that overlap the reference.

        Tokenized alone, text may gain a leading space. Tokenized after the prompt, it may merge with the prompt's last
        token. So it is tokenized after the first context that it does not merge with.
        """
        for context in (self.ending, "\n", ""):
            before = _encode(tokenizer, context)
            found = tokenizer(context + span.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if found["input_ids"][: len(before)] == before:
                break
        start, stop = span.start + len(context), span.stop + len(context)
        offsets = enumerate(found["offset_mapping"][len(before) :], len(self.ids))
        inside = [index for index, (first, last) in offsets if first < stop and last > start]
        return self.ids + found["input_ids"][len(before) :], inside


def _encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's special tokens, unless a chat template has already written BOS into the text."""
    return _encode(tokenizer, text, not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)))
