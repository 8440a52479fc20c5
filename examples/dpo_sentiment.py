"""The DPO paper's sentiment experiment in small: reward against the exact KL, for each value of beta.

The model continues the openings of reviews, a classifier ranks the continuations, and DPO trains on those pairs.
With --data it trains on your pairs instead (chosen, rejected and optionally prompt), and held-out accuracy takes the
classifier's place.
"""

import argparse
import copy
import random
from itertools import combinations, product
from typing import Any

import torch
import transformers
from common import Pair, count, hold_out, load_model, load_rows, make_parser, sample, tokenize_pairs
from matplotlib.figure import Figure
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm, trange

import fastpref
from fastpref import hf

SUBJECTS = ["movie", "film", "story", "acting", "ending", "script", "sequel", "music", "cast", "plot", "show", "book"]
FRAMES = ["The {} was", "I thought the {} was", "This {} is", "Honestly, the {}", "My friends said the {}"]
FRAMES += ["To me the {} felt", "Overall, the {} is", "I found the {}", "Critics called the {}", "In the end, the {}"]
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def positivity(judge: Any, tokenizer: Any, prompt: list[int], completions: list[list[int]]) -> list[float]:
    texts = tokenizer.batch_decode([prompt + tokens for tokens in completions], skip_special_tokens=True)
    verdicts = judge(texts, batch_size=len(texts))
    return [verdict["score"] if verdict["label"] == "POSITIVE" else 1 - verdict["score"] for verdict in verdicts]


def ranked_pairs(model: Any, tokenizer: Any, judge: Any, prompts: list[list[int]], tokens: int) -> list[Pair]:
    """Four samples of each prompt make six pairs."""
    pairs = []
    for first in trange(0, len(prompts), 16, desc="sampling pairs"):
        own = prompts[first : first + 16]
        for prompt, group in zip(own, sample(model, tokenizer, own, 4, tokens), strict=True):
            ranking = sorted(zip(positivity(judge, tokenizer, prompt, group), group, strict=True), reverse=True)
            for (_, better), (_, worse) in combinations(ranking, 2):
                pairs.append({"prompt_ids": prompt, "chosen_ids": better, "rejected_ids": worse})
    return pairs


def dpo(policy: Any, reference: Any, pairs: list[Pair], beta: float) -> torch.Tensor:
    """The loss, whose gradient `model_loss` finds in the same pass over the vocabulary as the log-probs."""
    rows = [(pair["prompt_ids"], pair[side]) for side in ("chosen_ids", "rejected_ids") for pair in pairs]

    def padded(lists: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(each) for each in lists], True, value).to(policy.device)

    ids = padded([prompt + completion for prompt, completion in rows], 0)
    labels = padded([[-100] * len(prompt) + completion for prompt, completion in rows], -100)
    mask = padded([[1] * len(prompt + completion) for prompt, completion in rows], 0)
    with torch.no_grad():
        ref_logps = hf.model_logprobs(reference, ids, labels, mask, pack=True).sum(1).chunk(2)

    def loss_fn(logprobs: torch.Tensor) -> torch.Tensor:
        return fastpref.dpo_loss(*logprobs.sum(1).chunk(2), *ref_logps, beta=beta).loss

    units = torch.arange(len(pairs)).repeat(2)[:, None]  # the gradients of a pair's two rows depend on each other
    return hf.model_loss(policy, ids, labels, loss_fn, mask, pack=True, units=units).loss


@torch.no_grad()
def evaluate(
    policy: Any, reference: Any, tokenizer: Any, judge: Any, held: list[Pair], tokens: int
) -> tuple[float, float]:
    """KL(policy ‖ reference) of a completion, and the reward. At each sampled token the KL is exact."""
    divergences, rewards = [], []
    for first in range(0, len(held), 8):
        prompts = [pair["prompt_ids"] for pair in held[first : first + 8]]
        groups = sample(policy, tokenizer, prompts, 8 if judge else 1, tokens)
        divergences += (
            hf.model_divergence(policy, reference, hf.pack_groups(prompts, groups)).divergence.sum(1).tolist()
        )
        if judge:
            rewards += [r for p, own in zip(prompts, groups, strict=True) for r in positivity(judge, tokenizer, p, own)]
        else:
            batch = hf.collate_pairs(held[first : first + 8])
            _, chosen, rejected = fastpref.dpo_loss(
                *hf.pair_logprobs(policy, batch), *hf.pair_logprobs(reference, batch)
            )
            rewards += (((chosen - rejected).sign() + 1) / 2).tolist()  # a tie counts half
    return sum(divergences) / len(divergences), sum(rewards) / len(rewards)


def main(args: argparse.Namespace) -> None:
    transformers.set_seed(args.seed)
    rows = load_rows(args)
    reference, tokenizer = load_model(args)
    if rows:
        judge, limit = None, min(args.max_length, reference.config.max_position_embeddings - args.new_tokens)
        pairs, held = hold_out(tokenize_pairs(rows, tokenizer, limit), args.held_out)
    else:
        judge = transformers.pipeline("text-classification", JUDGE, device=args.device)
        openings = [frame.format(subject) for frame, subject in product(FRAMES, SUBJECTS)]
        prompts, unseen = hold_out(tokenizer(random.sample(openings, len(openings))).input_ids, args.held_out)
        pairs = ranked_pairs(reference, tokenizer, judge, prompts[: args.steps * args.pairs], args.new_tokens)
        held = [{"prompt_ids": prompt} for prompt in unseen]

    axes = Figure(layout="constrained").subplots()
    start = evaluate(reference, reference, tokenizer, judge, held, args.new_tokens)
    print(f"{len(pairs)} pairs. Before training: reward {start[1]:.2f}")
    for beta in args.beta:
        policy, points = copy.deepcopy(reference), [start]
        optimizer = torch.optim.AdamW(policy.parameters(), args.lr, fused=True)
        for step in (progress := tqdm(range(1, args.steps + 1), desc=f"beta {beta}")):
            loss = dpo(policy, reference, random.sample(pairs, min(args.pairs, len(pairs))), beta)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            progress.set_postfix(loss=loss.item())
            if step % 20 == 0 or step == args.steps:
                points.append(evaluate(policy, reference, tokenizer, judge, held, args.new_tokens))
        print(f"beta {beta}: reward {points[-1][1]:.2f} at KL {points[-1][0]:.2f}")
        axes.plot(*zip(*points, strict=True), marker="o", label=f"β = {beta}")
    axes.set(
        xlabel="KL(policy ‖ reference), in nats a completion",
        ylabel="probability of positive" if judge else "held-out accuracy",
    )
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(plot := args.out / "reward_against_kl.png")
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = make_parser(__doc__, model="distilbert/distilgpt2", out="dpo", steps=60, lr=2e-5)
    parser.add_argument("--beta", type=float, nargs="+", default=[0.1, 0.5, 2.5], help="default: 0.1 0.5 2.5")
    parser.add_argument("--pairs", type=count, default=8, help="in a step (default: 8)")
    parser.add_argument("--held-out", type=count, default=24, help="the most prompts to evaluate on (default: 24)")
    parser.add_argument("--new-tokens", type=count, default=16, help="in a sample (default: 16)")
    parser.add_argument("--max-length", type=count, default=512, help="longer pairs are left out (default: 512)")
    main(parser.parse_args())
