"""The flags of `fastpref bench step`."""

import argparse
from itertools import product
from typing import Any

from fastpref._tools.bench.step_work import GROUP, LENGTHS, SHAPES, Step
from fastpref._tools.cli.arguments import count

FLAGS = ("trainer", "model", "layers", "training", "lengths", "pairs", "loop")
_USUAL_LENGTHS = {"dpo": "ultrafeedback", "grpo": "rollouts", "reward": "hh"}


def add_arguments(group: Any) -> None:
    group.add_argument(
        "--trainer", choices=_USUAL_LENGTHS, help="grpo is the update, without generation (default: dpo)"
    )
    group.add_argument(
        "--model",
        choices=SHAPES,
        help="a random Llama, or a Qwen3.5-style hybrid as wide as 135M (default: 1B on a GPU, small on a CPU)",
    )
    group.add_argument("--layers", type=count, help="in place of the model's; its vocabulary changes in proportion")
    group.add_argument("--training", nargs="+", choices=("full", "lora"), help="default: both")
    group.add_argument(
        "--lengths",
        nargs="+",
        choices=LENGTHS,
        help="equal has short prompts and no padding, where packing helps least; rollouts have prompts of 2,500 tokens "
        "and completions of about 300 (default: ultrafeedback for dpo, hh for reward, rollouts for grpo)",
    )
    group.add_argument("--pairs", type=count, help=f"in a step; for grpo, rollouts in groups of {GROUP} (default: 8)")
    group.add_argument("--loop", choices=("trl", "plain"), help="plain is a DPO step that needs no TRL (default: trl)")


def works(args: argparse.Namespace, dtypes: list[str]) -> list[Step]:
    trainer, pairs, loop = args.trainer or "dpo", args.pairs or 8, args.loop or "trl"
    model = args.model or ("1B" if args.device.type == "cuda" else "small")
    lengths = args.lengths or [_USUAL_LENGTHS[trainer]]
    if "float16" in dtypes or args.device.index:
        raise ValueError("the step job runs in bfloat16 or float32, on the first visible GPU or the CPU")
    if any((each == "rollouts") != (trainer == "grpo") for each in lengths):
        raise ValueError("--trainer grpo takes --lengths rollouts, and the other trainers take the lengths of pairs")
    if trainer == "grpo" and pairs % GROUP:
        raise ValueError(f"--pairs counts rollouts for --trainer grpo, and must be a multiple of {GROUP}, got {pairs}")
    if loop == "plain" and trainer != "dpo":
        raise ValueError(f"--loop plain is a DPO step, so it does not take --trainer {trainer}")
    if model == "hybrid" and (args.layers or 4) % 4:
        raise ValueError(f"the hybrid has attention in every fourth layer: --layers {args.layers} is no multiple of 4")
    return [
        Step(model, training, each, pairs, dtype, trainer, args.layers, loop)
        for dtype, each, training in product(dtypes, lengths, args.training or ["full", "lora"])
    ]
