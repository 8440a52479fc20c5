"""Preference pairs as token ids, split into a prompt and two completions where TRL's trainers split them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from fastpref.hf._data.rows import refuse_rows

Pair = dict[str, Any]
Content = Any  # text, or a list of chat messages
_SIDES = ("chosen", "rejected")
_INSTEAD_OF_CONTENT = {"tool_calls", "thinking", "reasoning_content"}
_RENAME = "Rename it to 'prompt', or remove it if it is no prompt."
_RATINGS = ("score_{}", "{}_score", "rating_{}", "{}_rating", "{}-rating")
_PROMPTS = {"prompt", "question", "instruction", "query", "input", "problem", "context", "conversations", "messages"}


def tokenize_pairs(tokenizer: Any, rows: Iterable[Mapping[str, Any]]) -> list[Pair]:
    """The `prompt_ids`, `chosen_ids` and `rejected_ids` of each row, as TRL's `DPOTrainer` makes them.

    `prompt_ids + chosen_ids` is the sequence that its `RewardTrainer` makes. Text gets a final EOS, and messages go
    through the chat template. Nothing is truncated or left out: a `ValueError` names the bad rows, counted from 0.

    A row's `margin` is kept. Without one, ratings such as `score_chosen` and `score_rejected` give their difference.

    Args:
        tokenizer: a Transformers tokenizer.
        rows: dictionaries, or a `datasets.Dataset`. `chosen` and `rejected` are both text or both lists of chat
            messages, and follow `prompt`. Without that column, the prompt is what the two start with. A chat may have
            `tools` and `chat_template_kwargs`. A row that has ids in place of `chosen` and `rejected` keeps them.

    Example:
        >>> from fastpref._tools.tiny import byte_tokenizer
        >>> tokenize_pairs(byte_tokenizer(), [{"chosen": "1+1=2", "rejected": "1+1=3"}])
        [{'prompt_ids': [18, 12, 18, 30], 'chosen_ids': [19, 1], 'rejected_ids': [20, 1]}]
    """
    pairs, problems = [], []
    for index, row in enumerate(rows):
        try:
            pairs.append(tokenize_pair(tokenizer, row) | _margin(row))
        except ValueError as error:
            problems.append(f"Row {index} {error}")
    refuse_rows(problems)
    return pairs


def tokenize_pair(tokenizer: Any, row: Mapping[str, Any], rename: str = _RENAME) -> Pair:
    """The three lists of ids. The message of its `ValueError` goes on from the row's name: "has no column ..."."""
    if not isinstance(row, Mapping):
        raise ValueError(f"is {row!r:.60}, not a dictionary of columns.")
    if "chosen" not in row and "chosen_ids" in row:
        return {name: _given_ids(row, name) for name in ("prompt_ids", "chosen_ids", "rejected_ids")}
    parts = _parts(row)
    if "prompt" not in row and (column := _unread_prompt(row, parts[0])) is not None:
        raise ValueError(f"seems to have its prompt in {column!r}, which would be ignored. {rename}")
    try:
        prompt, chosen, rejected = (_text_ids if isinstance(parts[1], str) else _chat_ids)(tokenizer, row, *parts)
    except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be tokenized: {str(error).rstrip('.')}.") from error
    # Tokens may merge across the prompt's end, and a template may render a prompt differently once it is answered.
    cut = min(_common_length(prompt, chosen), _common_length(prompt, rejected))
    return {"prompt_ids": prompt[:cut], "chosen_ids": chosen[cut:], "rejected_ids": rejected[cut:]}


def _parts(row: Mapping[str, Any]) -> tuple[Content, Content, Content]:
    """The prompt and the two completions, all of one kind."""
    if any(row.get(name) is not None and row[name] not in ([], "") for name in ("image", "images")):
        raise ValueError("has images, and only text is tokenized here.")
    chosen, rejected = (_content(row, side) for side in _SIDES)
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise ValueError("has text on one side and chat messages on the other.")
    if "prompt" not in row:
        return _split_prompt(chosen, rejected)
    are_whole_chats = isinstance(chosen, list) and all(chat[0]["role"] != "assistant" for chat in (chosen, rejected))
    if are_whole_chats and not isinstance(row["prompt"], list):  # a copy of their question, as in UltraFeedback
        return _split_prompt(chosen, rejected)
    prompt = _content(row, "prompt")
    if isinstance(prompt, str) == isinstance(chosen, str):
        return prompt, chosen, rejected
    raise ValueError(f"needs a prompt of the same kind as chosen and rejected, text or messages, got {prompt!r:.60}.")


def _unread_prompt(row: Mapping[str, Any], shared: Content) -> str | None:
    """A column that has a prompt's name, or a sentence where the sides share nothing, and that they do not repeat."""
    chosen = row["chosen"]
    if isinstance(chosen, list) and chosen[0]["role"] != "assistant":  # whole conversations
        return None
    named, others = [], []
    for name, value in row.items():
        is_chat = isinstance(value, list) and value and isinstance(value[0], Mapping)
        is_text = isinstance(value, str) and value.strip() and value.strip() not in chosen
        if name in _SIDES or name == "tools" or not (is_chat or is_text):
            continue
        if str(name).strip().lower() in _PROMPTS:
            named.append(name)
        elif not shared and ("role" in value[0] if is_chat else len(value.split()) > 3 or value.endswith(("?", "？"))):
            others.append(name)
    return next(iter(named + others), None)


def _margin(row: Mapping[str, Any]) -> dict[str, float]:
    def number(column: str) -> float:
        try:
            value = float(row[column])
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"has {row[column]!r:.60} in {column!r}, which is not a number such as 1.5.")
        return value

    for columns in (["margin"], *([form.format(side) for side in _SIDES] for form in _RATINGS)):
        if all(row.get(column) not in (None, "") for column in columns):
            return {"margin": number(columns[0]) - sum(map(number, columns[1:]))}
    return {}


def _content(row: Mapping[str, Any], column: str) -> Content:
    if column not in row:
        raise ValueError(f"has no column {column!r}, only {list(row)!r:.200}.")
    value = row[column]
    is_chat = isinstance(value, list) and value and all(isinstance(turn, Mapping) and "role" in turn for turn in value)
    if not (isinstance(value, str) or is_chat):
        raise ValueError(f"has {value!r:.60} in {column!r}, which is neither text nor a list of messages with roles.")
    for turn in value if is_chat else ():  # a template would write "None", or nothing
        if turn.get("content") is None and not any(turn.get(key) for key in turn.keys() & _INSTEAD_OF_CONTENT):
            raise ValueError(f"has a message without content in {column!r}: {turn!r:.60}.")
    return value


def _given_ids(row: Mapping[str, Any], column: str) -> list[int]:
    ids = row.get(column, [] if column == "prompt_ids" else None)
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        raise ValueError(f"has {ids!r:.60} in {column!r}, which is not a list of token ids.")
    return list(ids)


def _split_prompt(chosen: Content, rejected: Content) -> tuple[Content, Content, Content]:
    """Each completion keeps at least one character or message, and the space before its first word."""
    cut, shorter = _common_length(chosen, rejected), min(len(chosen), len(rejected))
    if cut and (cut == shorter or chosen[cut - 1] == " "):
        cut -= 1
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _text_ids(tokenizer: Any, row: Mapping[str, Any], prompt: str, *completions: str) -> list[list[int]]:
    if (eos := tokenizer.eos_token) is None:
        raise ValueError("the tokenizer has no EOS token to end a completion with")
    texts = [prompt, *(prompt + text.removesuffix(eos) + eos for text in completions)]
    return [tokenizer(text, verbose=False)["input_ids"] for text in texts]


def _chat_ids(tokenizer: Any, row: Mapping[str, Any], prompt: Content, *completions: Content) -> list[list[int]]:
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, "tokenize": True, "return_dict": True, **(row.get("chat_template_kwargs") or {})}
    wholes = [tokenizer.apply_chat_template(prompt + turns, **options)["input_ids"] for turns in completions]
    if not prompt:
        return [[], *wholes]
    return [tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **options)["input_ids"], *wholes]


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
