"""RLPR's tags: which responses can be scored, and the text in which the reference answer is scored."""

import re
from typing import NamedTuple

MODES = {"R1": ("<think>", "</think>", "<answer>", "</answer>"), "R1_nothink": ("<answer>", "</answer>")}


class AnswerSpan(NamedTuple):
    text: str
    start: int  # of the reference, in characters
    stop: int


def has_format(response: str, mode: str) -> bool:
    """Each tag once and in order. In R1, nothing comes before `<think>`."""
    return _once_in_order(response, MODES[mode]) and (mode != "R1" or response.startswith("<think>"))


def with_reference(prompt: str, response: str, reference: str, mode: str, eos: str) -> AnswerSpan | None:
    """The response with the reference in place of its answer, or None. Its own closing tag is not needed."""
    if not _once_in_order(response, MODES[mode][:-1]):
        return None
    reasoning, tag, answer = response.partition("<answer>")
    space = re.split(r"\S", answer, maxsplit=1)[0] or " "
    return _passage(prompt + reasoning + tag + space, reference, f" </answer>{eos}")


def without_reasoning(prompt: str, reference: str, eos: str) -> AnswerSpan:
    """The baseline's text, which has no tags."""
    return _passage(f"{prompt} ", reference, f" {eos}")


def _passage(before: str, reference: str, after: str) -> AnswerSpan:
    return AnswerSpan(before + reference + after, len(before), len(before) + len(reference))


def _once_in_order(response: str, tags: tuple[str, ...]) -> bool:
    places = [response.find(tag) for tag in tags]
    return all(response.count(tag) == 1 for tag in tags) and places == sorted(places)
