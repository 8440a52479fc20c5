"""RLPR's text: the prompt that asks for the tags, which responses can be scored, and the tokens that are scored."""

import hashlib
import json
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from fastpref._common.checks import check_choice

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor
Mode = Literal["R1", "R1_nothink"]
MODES = {"R1": ("<think>", "</think>", "<answer>", "</answer>"), "R1_nothink": ("<answer>", "</answer>")}

_INSTRUCTIONS = {
    "R1": "Work through the question between <think> and </think>. Then put only the final answer between <answer> "
    "and </answer>.",
    "R1_nothink": "Work through the question step by step. Then put only the final answer between <answer> and "
    "</answer>.",
}
_ENDING = 200  # characters of a prompt: more than enough for its last tags, and for the tokenizer's context
_TRAILING_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?(<answer>\s*)?\Z")


def rlpr_prompt(question: str, *, mode: Mode = "R1") -> list[dict[str, str]]:
    """A chat that asks a question, and asks for the tags that `RLPRScorer` looks for.

    It is one user message, because some chat templates take no system message. The instruction comes first, so that
    a packed batch feeds it once for all questions.

    Args:
        question: its text.
        mode: the scorer's.

    Example:
        >>> print(rlpr_prompt("What is 6 times 7?", mode="R1_nothink")[0]["content"])
        Work through the question step by step. Then put only the final answer between <answer> and </answer>.
        <BLANKLINE>
        What is 6 times 7?
    """
    check_choice("mode", mode, MODES)
    if not isinstance(question, str):
        raise TypeError(f"question must be one string, got {type(question).__name__}.")
    return [{"role": "user", "content": f"{_INSTRUCTIONS[mode]}\n\n{question}"}]


class TokenizedPrompt(NamedTuple):
    ids: list[int]
    text: str
    text_gives_ids: bool = True

    @classmethod
    def of(cls, tokenizer: Any, prompt: Prompt, template_kwargs: Mapping[str, Any]) -> "TokenizedPrompt":
        if isinstance(prompt, str):
            has_bos = tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)  # a chat template wrote it
            return cls(_encode(tokenizer, prompt, add_special_tokens=not has_bos), prompt)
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

    def key(self, reference: str) -> str:
        """Under which a saved state holds this prompt's baseline."""
        prompt = self.text if self.text_gives_ids else self.ids
        return hashlib.sha256(json.dumps([prompt, reference]).encode()).hexdigest()

    def read(self, response: str, mode: Mode) -> tuple[str | None, bool]:
        """The part of a response that comes before its answer, if it can be scored, and whether its format is right.

        Tags that the prompt ends with count as the response's. Scoring needs no `</answer>`.
        """
        opens, closes, answers = _TRAILING_TAGS.findall(self.text[-_ENDING:])[0]
        # Templates turn thinking off with an empty block, or its closing tag alone. A model may think all the same.
        if closes:
            opens, closes = ("", "") if "<think>" in response else (opens or "<think>", closes)
        turn = (prefill := opens + closes + answers) + response
        if not _once_in_order(turn, MODES[mode][:-1]):
            return None, False
        format_ok = _once_in_order(turn, MODES[mode]) and (mode != "R1" or turn.startswith("<think>"))
        reasoning, tag, answer = turn.partition("<answer>")
        space = re.split(r"\S", answer, maxsplit=1)[0] or " "
        return (reasoning + tag + space).removeprefix(prefill), format_ok

    def followed_by(self, tokenizer: Any, before: str, reference: str, after: str) -> tuple[list[int], list[int]]:
        """The prompt's tokens and then the three texts', and the indices of those that overlap the reference.

        Tokenized alone, text may gain a leading space. Tokenized after the prompt, it may merge with the prompt's last
        token. So it is tokenized after the first context that it does not merge with.
        """
        for context in (self.text[-_ENDING:], "\n", ""):
            skipped, text = _encode(tokenizer, context), context + before + reference + after
            found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if found["input_ids"][: len(skipped)] == skipped:
                break
        start, offsets = len(context + before), enumerate(found["offset_mapping"][len(skipped) :], len(self.ids))
        inside = [index for index, (first, last) in offsets if first < start + len(reference) and last > start]
        return self.ids + found["input_ids"][len(skipped) :], inside


def _once_in_order(text: str, tags: tuple[str, ...]) -> bool:
    places = [text.find(tag) for tag in tags]
    return all(text.count(tag) == 1 for tag in tags) and places == sorted(places)


def _encode(tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
