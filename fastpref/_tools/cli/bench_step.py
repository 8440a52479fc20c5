"""The flags of `fastpref bench step`."""

import argparse
from itertools import product
from typing import Any

from fastpref._common.checks import check_number
from fastpref._tools.bench.step_work import GROUP, LENGTHS, SAVINGS, SHAPES, Step
from fastpref._tools.cli.arguments import count

FLAGS = (
    "trainer",
    "model",
    "layers",
    "training",
    "lengths",
    "data",
    "pairs",
    "micro_batch",
    "entropy_coef",
    "savings",
    "loop",
)
_USUAL_LENGTHS = {"dpo": "ultrafeedback", "grpo": "rollouts", "reward": "hh"}


def add_arguments(group: Any) -> None:
    group.add_argument(
        "--trainer", choices=_USUAL_LENGTHS, help="grpo is the update, without generation (default: dpo)"
    )
    group.add_argument(
        "--model",
        metavar="NAME",
        help="a model on the Hub or in a folder; or a random one: the Llamas 1B, 135M and small, or hybrid, a Qwen3.5 "
        "as wide as 135M (default: 1B on a GPU, small on a CPU)",
    )
    group.add_argument(
        "--layers", type=count, help="in place of a random model's; its vocabulary changes in proportion"
    )
    group.add_argument("--training", nargs="+", choices=("full", "lora"), help="default: both")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--data",
        metavar="FILE",
        help="your pairs, for a real --model: a file, a folder or a name on the Hub, as hf.load_rows takes. Of its "
        "first 10,000 rows, a batch of typical lengths is timed.",
    )
    source.add_argument(
        "--lengths",
        nargs="+",
        choices=LENGTHS,
        help="of random tokens. equal has short prompts and no padding, where packing helps least. rollouts have "
        "prompts of 2,500 tokens and completions of about 300; unshared gives each its own prompt, and no padding "
        "(default: ultrafeedback for dpo, hh for reward, rollouts for grpo)",
    )
    group.add_argument("--pairs", type=count, help=f"in a step; for grpo, rollouts in groups of {GROUP} (default: 8)")
    group.add_argument(
        "--micro-batch",
        nargs="+",
        type=count,
        metavar="N",
        help=f"pairs or rollouts at a time, with their gradients accumulated (default: all, or {GROUP} for grpo)",
    )
    group.add_argument("--entropy-coef", type=float, metavar="WEIGHT", help="an entropy bonus, for grpo")
    group.add_argument("--savings", nargs="+", choices=SAVINGS, help="which to time beside stock (default: all)")
    group.add_argument("--loop", choices=("trl", "plain"), help="plain is a DPO step that needs no TRL (default: trl)")


def works(args: argparse.Namespace, dtypes: list[str]) -> list[Step]:
    trainer, pairs, loop = args.trainer or "dpo", args.pairs or 8, args.loop or "trl"
    model = args.model or ("1B" if args.device.type == "cuda" else "small")
    lengths = args.lengths or [None if args.data else _USUAL_LENGTHS[trainer]]
    entropy_coef, sizes = args.entropy_coef or 0.0, args.micro_batch or [None]
    check_number("--entropy-coef", entropy_coef, least=0)
    if "float16" in dtypes or args.device.index:
        raise ValueError("the step job runs in bfloat16 or float32, on the first visible GPU or the CPU")
    if any((each in ("rollouts", "unshared")) != (trainer == "grpo") for each in lengths):
        raise ValueError("--trainer grpo takes --lengths rollouts or unshared, and the other trainers take pairs")
    if args.data and model in SHAPES:
        raise ValueError("--data needs a tokenizer: give --model the name or folder of a real model")
    if args.layers and model not in SHAPES:
        raise ValueError(f"--layers is for the random models ({', '.join(SHAPES)}), and {model} runs whole")
    if entropy_coef and trainer != "grpo":
        raise ValueError("--entropy-coef is for --trainer grpo")
    if uneven := [size for size in sizes if size and pairs % size]:
        raise ValueError(f"--micro-batch {uneven[0]} does not divide the step's --pairs {pairs}")
    if trainer == "grpo" and pairs % GROUP:
        raise ValueError(f"--pairs counts rollouts for --trainer grpo, and must be a multiple of {GROUP}, got {pairs}")
    if loop == "plain" and trainer != "dpo":
        raise ValueError(f"--loop plain is a DPO step, so it does not take --trainer {trainer}")
    if model == "hybrid" and (args.layers or 4) % 4:
        raise ValueError(f"the hybrid has attention in every fourth layer: --layers {args.layers} is no multiple of 4")
    return [
        Step(model, training, each, pairs, dtype, trainer, args.layers, loop, args.data, size, entropy_coef)
        for dtype, each, training, size in product(dtypes, lengths, args.training or ["full", "lora"], sizes)
    ]
