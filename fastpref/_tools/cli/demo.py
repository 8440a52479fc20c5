"""`fastpref demo`: a few DPO steps that teach a model to answer briefly."""

import argparse
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import fastpref
from fastpref import hf
from fastpref._common.checks import check_number
from fastpref._engine import backends
from fastpref._engine.workspace import MIB
from fastpref._tools import tiny
from fastpref._tools.cli.arguments import add_device, count

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS = [  # a question, the answer to prefer, and the one to avoid
    ("What is the capital of Japan?", "Tokyo.", "What a great question! Many people would say that it is Tokyo."),
    ("How many legs has a spider?", "Eight.", "Spiders are fascinating, and I am happy to say they have eight."),
    ("What is 12 times 12?", "144.", "Let me think about that for a moment. I believe it comes to 144."),
    ("Which gas do plants take in?", "Carbon dioxide.", "Thanks for asking! As you may know, it is carbon dioxide."),
    ("Name the largest ocean.", "The Pacific.", "Of course! There are several, and the Pacific is the largest."),
    ("At what temperature does ice melt?", "At 0 °C.", "That is an interesting topic. Broadly speaking, at 0 °C."),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=_MODEL, metavar="NAME_OR_FOLDER", help=f"default: {_MODEL}")
    source.add_argument("--offline", action="store_true", help="use a tiny random model, and download nothing")
    parser.add_argument("--steps", type=count, default=8, help="default: 8")
    parser.add_argument("--lr", type=float, help="the learning rate (default: 2e-6, or 1e-3 offline)")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    rate = (1e-3 if args.offline else 2e-6) if args.lr is None else args.lr
    check_number("--lr", rate, above=0)
    model, tokenizer = _load(args)
    prompts, chosen, rejected = _tokenize(tokenizer)
    batch = hf.pack_pairs(prompts, chosen, rejected)
    with torch.no_grad():
        reference = hf.pair_logprobs(model, batch)
        difference, vocabulary = _difference_from_full_logits(model, prompts[0], rejected[0])
    positions = (
        2 * len(prompts) * max(len(p) + max(len(c), len(r)) for p, c, r in zip(prompts, chosen, rejected, strict=True))
    )
    print(f"Backend: {backends.choose('auto', args.device, torch.float32)} on {args.device}")
    print(f"Largest difference from the full-logits reference: {difference:.1e}")
    print(
        f"Full float32 logits, never built: {positions * vocabulary * 4 / MIB:,.1f} MiB a pass for these "
        f"{len(prompts)} pairs, and {16 * 1024 * vocabulary * 4 / MIB:,.0f} MiB for 8 pairs of 1,024 tokens\n"
    )

    print(f"{'step':>7}{'loss':>9}{'margin':>9}{'seconds':>9}")
    optimizer, start = torch.optim.AdamW(model.parameters(), rate, fused=True), time.perf_counter()
    for step in range(1, args.steps + 1):
        loss, chosen_rewards, rejected_rewards = fastpref.dpo_loss(*hf.pair_logprobs(model, batch), *reference)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        margin, elapsed = (chosen_rewards - rejected_rewards).mean().item(), time.perf_counter() - start
        print(f"{f'{step}/{args.steps}':>7}{loss.item():9.4f}{margin:9.3f}{elapsed:9.1f}", flush=True)
    return 0


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    torch.manual_seed(0)
    print(f"Model: {'a tiny random Llama' if args.offline else args.model}", flush=True)
    if args.offline:
        return tiny.random_llama().to(args.device).eval(), tiny.byte_tokenizer()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        return model.to(args.device), transformers.AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {args.model} (--offline needs no model): {str(error).splitlines()[0]}"
        ) from error


def _tokenize(tokenizer: Any) -> list[list[list[int]]]:
    def prompt(question: str) -> str:
        if tokenizer.chat_template is None:
            return f"Question: {question}\nAnswer:\n"
        chat = [{"role": "user", "content": question}]
        return str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    end = tokenizer.eos_token or ""
    texts = [(prompt(question), good + end, bad + end) for question, good, bad in _PAIRS]
    return [tokenizer(list(column), add_special_tokens=False)["input_ids"] for column in zip(*texts, strict=True)]


def _difference_from_full_logits(model: Any, prompt: list[int], completion: list[int]) -> tuple[float, int]:
    """Also the size of the vocabulary."""
    ids = torch.tensor([prompt + completion], device=model.device)
    logits: Tensor = model(input_ids=ids).logits[:, :-1]
    expected = logits.double().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return float((hf.model_logprobs(model, ids, ids) - expected).abs().max()), logits.shape[-1]
