"""`fastpref demo`: a few DPO steps that teach a model to answer briefly."""

import argparse
import time
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fastpref
from fastpref import hf
from fastpref._common.checks import check_number
from fastpref._engine import backends
from fastpref._engine.workspace import MIB
from fastpref._tools import tiny
from fastpref._tools.cli.arguments import add_device, count

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BACKENDS = {"triton": "Triton kernels", "cpu": "C++ kernels", "torch": "plain PyTorch"}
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
    ids, labels, mask = (tensor.to(args.device) for tensor in _batch(tokenizer))
    with torch.no_grad():
        reference = hf.model_logprobs(model, ids, labels, mask, pack=True)
        logits = model(input_ids=ids[-1:], attention_mask=mask[-1:]).logits[0, :-1]
    expected = -torch.nn.functional.cross_entropy(logits.double(), labels[-1, 1:], reduction="none")
    multiply_adds = int((labels != -100).sum()) * model.get_output_embeddings().weight.numel()
    token_mib = logits.shape[-1] * 4 / MIB
    backend = backends.choose("auto", args.device, torch.float32, multiply_adds)
    print(f"Backend: {backend} ({_BACKENDS[backend]}) on {args.device}")
    print(f"Largest difference from the full-logits reference: {(reference[-1] - expected).abs().max():.1e}")
    print(
        f"Full float32 logits, never built: {ids.numel() * token_mib:,.1f} MiB a pass for these {len(_PAIRS)} pairs, "
        f"and {16 * 1024 * token_mib:,.0f} MiB for 8 pairs of 1,024 tokens\n"
    )

    def dpo(logprobs: Tensor) -> fastpref.PreferenceOutput:
        return fastpref.dpo_loss(*logprobs.sum(1).chunk(2), *reference.sum(1).chunk(2))

    print(f"{'step':>7}{'loss':>9}{'margin':>9}{'seconds':>9}")
    pairs = torch.arange(len(_PAIRS), device=args.device).repeat(2)[:, None]
    optimizer, start = torch.optim.AdamW(model.parameters(), rate, fused=True), time.perf_counter()
    for step in range(1, args.steps + 1):
        output = hf.model_loss(model, ids, labels, lambda logprobs: dpo(logprobs).loss, mask, pack=True, units=pairs)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss, chosen_rewards, rejected_rewards = dpo(output.logprobs.detach())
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


def _batch(tokenizer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Right-padded ids, labels and attention mask: the chosen rows, and then the rejected."""

    def prompt(question: str) -> str:
        if tokenizer.chat_template is None:
            return f"Question: {question}\nAnswer:\n"
        chat = [{"role": "user", "content": question}]
        return str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    ids, labels, end = [], [], tokenizer.eos_token or ""
    for side in (1, 2):
        for pair in _PAIRS:
            question, answer = tokenizer([prompt(pair[0]), pair[side] + end], add_special_tokens=False)["input_ids"]
            ids.append(torch.tensor(question + answer))
            labels.append(torch.tensor([-100] * len(question) + answer))
    pad = partial(pad_sequence, batch_first=True)
    return pad(ids), pad(labels, padding_value=-100), pad([torch.ones_like(row) for row in ids])
