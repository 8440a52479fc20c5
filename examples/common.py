"""What the examples share: their flags, the user's data, and sampling."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

from fastpref import hf

Row = dict[str, Any]
Pair = dict[str, Any]  # prompt_ids, chosen_ids and rejected_ids, beside the row's own columns


def make_parser(description: str | None, *, model: str, out: str, steps: int, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=model, help="a name or a folder (default: %(default)s)")
    parser.add_argument(
        "--data", help="a file, a folder or a data set's name; or a format such as json, with --data-files"
    )
    parser.add_argument("--data-files", nargs="+", help="the files in that format")
    parser.add_argument("--split", default="train", help="default: %(default)s")
    parser.add_argument("--steps", type=count, default=steps, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=lr, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("outputs", out), help="default: %(default)s")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def load_model(args: argparse.Namespace) -> tuple[Any, Any]:
    """In evaluation mode: dropout would make the policy differ from itself."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model.to(args.device).eval(), transformers.AutoTokenizer.from_pretrained(args.model)


def load_rows(args: argparse.Namespace, **kinds: type | tuple[type, ...]) -> list[Row]:
    """The user's rows, or none without `--data`. Each column in `kinds` must hold values of its type."""
    if args.data is None:
        if args.data_files:
            raise SystemExit("--data-files needs their format as well, such as --data json.")
        return []
    try:
        rows = hf.load_rows(args.data, data_files=args.data_files, split=args.split)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from error
    for index, row in enumerate(rows):
        for column, kind in kinds.items():
            if column not in row:
                raise SystemExit(f"Row {index} has no column {column!r}, only {list(row)}.")
            if not isinstance(row[column], kind):
                raise SystemExit(f"Row {index} has {row[column]!r:.60} in {column!r}, which is not of type {kind}.")
    return rows


def tokenize_pairs(rows: list[Row], tokenizer: Any, limit: int) -> list[Pair]:
    """The rows of at most `limit` tokens, with their ids. A prompt of no tokens gets one, to predict the first from."""
    try:
        tokenized = hf.tokenize_pairs(tokenizer, map(without_repeated_prompt, rows))
    except ValueError as error:
        raise SystemExit(error) from error
    first, pairs = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id, []
    for row, ids in zip(rows, tokenized, strict=True):
        ids["prompt_ids"] = ids["prompt_ids"] or [first]
        if len(ids["prompt_ids"]) + max(len(ids["chosen_ids"]), len(ids["rejected_ids"])) <= limit:
            pairs.append(row | ids)
    if len(pairs) < len(rows):
        print(f"Left out {len(rows) - len(pairs)} of {len(rows)} pairs that have more than {limit} tokens.")
    return pairs


def without_repeated_prompt(row: Row) -> Row:
    """Some data sets have the prompt's messages both in their own column and at the start of each chat."""
    prompt, chosen = row.get("prompt"), row.get("chosen")
    repeated = isinstance(prompt, list) and isinstance(chosen, list) and chosen[: len(prompt)] == prompt
    return row | {"prompt": None} if repeated else row


def hold_out(items: list[Any], most: int) -> tuple[list[Any], list[Any]]:
    """The items to train on, and the last fifth of them, up to `most`."""
    if len(items) < 5:
        raise SystemExit(f"Training and evaluation need at least 5 usable rows, got {len(items)}.")
    held = min(len(items) // 5, most)
    return items[:-held], items[-held:]


def sample(
    model: Any, tokenizer: Any, prompts: list[list[int]], each: int, tokens: int, temperature: float = 1.0
) -> list[list[list[int]]]:
    """`each` completions of every prompt, up to and with their EOS, from the model's whole distribution."""
    end = tokenizer.eos_token_id
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_side="left")
        for part in (rows, [torch.ones_like(row) for row in rows])
    )
    untruncated = {"do_sample": True, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "temperature": temperature}
    sizes = {"max_new_tokens": tokens, "num_return_sequences": each, "eos_token_id": end, "pad_token_id": end}
    found = model.generate(ids, attention_mask=mask, **untruncated, **sizes)[:, ids.shape[1] :].tolist()
    completions = [row[: row.index(end) + 1] if end in row else row for row in found]
    return [completions[first : first + each] for first in range(0, len(completions), each)]
