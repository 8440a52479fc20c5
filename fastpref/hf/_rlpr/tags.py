"""RLPR's tags: the prompt that asks for them, which responses can be scored, and the text that is scored."""

import re
from typing import Literal, NamedTuple

from fastpref._common.checks import check_choice

Mode = Literal["R1", "R1_nothink"]
MODES = {"R1": ("<think>", "</think>", "<answer>", "</answer>"), "R1_nothink": ("<answer>", "</answer>")}

_INSTRUCTIONS = {
    "R1": "Work through the question between <think> and </think>. Then put only the final answer between <answer> "
    "and </answer>.",
    "R1_nothink": "Work through the question step by step. Then put only the final answer between <answer> and "
    "</answer>.",
}
_TRAILING_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?(<answer>\s*)?\Z")


class AnswerSpan(NamedTuple):
    """Text that follows a prompt, and where in it the reference answer is, in characters."""

    text: str
    start: int
    stop: int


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


class Turn(NamedTuple):
    """The assistant's turn: any tags that the prompt ends with, and then the response."""

    text: str
    prefilled: int  # how many of its characters are the prompt's

    @classmethod
    def of(cls, prompt_ending: str, response: str) -> "Turn":
        tags = _TRAILING_TAGS.search(prompt_ending)
        assert tags is not None  # every part is optional
        opens, closes, answers = (tag or "" for tag in tags.groups())
        # Templates turn thinking off with an empty block, or its closing tag alone. A model may think all the same.
        if closes:
            opens, closes = ("", "") if "<think>" in response else (opens or "<think>", closes)
        prefill = opens + closes + answers
        return cls(prefill + response, len(prefill))

    def has_format(self, mode: Mode) -> bool:
        """Each tag once and in order. In R1, nothing comes before `<think>`."""
        return self._once_in_order(MODES[mode]) and (mode != "R1" or self.text.startswith("<think>"))

    def with_reference(self, reference: str, mode: Mode, eos: str) -> AnswerSpan | None:
        """The response with the reference in place of its answer, or None. Its own closing tag is not needed."""
        if not self._once_in_order(MODES[mode][:-1]):
            return None
        reasoning, tag, answer = self.text.partition("<answer>")
        space = re.split(r"\S", answer, maxsplit=1)[0] or " "
        return _span((reasoning + tag + space)[self.prefilled :], reference, f" </answer>{eos}")

    def _once_in_order(self, tags: tuple[str, ...]) -> bool:
        places = [self.text.find(tag) for tag in tags]
        return all(self.text.count(tag) == 1 for tag in tags) and places == sorted(places)


def without_reasoning(reference: str, eos: str) -> AnswerSpan:
    """The baseline's text, which has no tags."""
    return _span(" ", reference, f" {eos}")


def _span(before: str, reference: str, after: str) -> AnswerSpan:
    return AnswerSpan(before + reference + after, len(before), len(before) + len(reference))
