"""A whole RLPR loop: sample, score, filter, update, checkpoint and resume.

The default questions are small sums from templates. With --data it takes yours, from the text columns that --columns
names. No verifier sees an answer: the reward is the probability that the model gives the reference.
"""

import argparse
import random
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from common import count, load_model, load_rows, make_parser, sample
from matplotlib.figure import Figure
from tqdm import trange

import fastpref
from fastpref import hf

MODE = "R1_nothink"
# A small model uses the tags only once it has seen them used.
SHOWN = [
    *hf.rlpr_prompt("What is 3 plus 4?", mode=MODE),
    {"role": "assistant", "content": "3 + 4 = 7. <answer>7</answer>"},
    *hf.rlpr_prompt("A box has 9 pens and 4 are taken. How many are left?", mode=MODE),
    {"role": "assistant", "content": "9 - 4 = 5. <answer>5</answer>"},
]
MOST_ROUNDS = 3  # of sampling in a step, to make up for the prompts that the filter drops


class Task(NamedTuple):
    prompt: list[int]
    reference: str


class Group(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]
    rewards: torch.Tensor
    scorable: torch.Tensor


def sums(size: int) -> list[tuple[str, str]]:
    questions = []
    for _ in range(size):
        a, b = random.randint(2, 12), random.randint(2, 9)
        forms = {
            f"A shelf holds {a} books and {b} more are added. How many are there?": a + b,
            f"A tree has {a + b} birds and {b} fly away. How many stay?": a,
            f"There are {b} bags with {a} nuts each. How many nuts is that?": a * b,
        }
        question = random.choice(list(forms))
        questions.append((question, str(forms[question])))
    return questions


def roll_out(model: Any, scorer: hf.RLPRScorer, tasks: list[Task], args: argparse.Namespace) -> list[Group]:
    tokenizer, prompts = scorer.tokenizer, [task.prompt for task in tasks]
    groups = sample(model, tokenizer, prompts, args.rollouts, args.new_tokens, args.temperature)
    responses = [tokenizer.batch_decode(group) for group in groups]
    scores = scorer.score(prompts, responses, [task.reference for task in tasks])
    return [Group(*parts) for parts in zip(prompts, groups, scores.rewards, scores.scorable, strict=True)]


def update(model: Any, optimizer: torch.optim.Optimizer, groups: list[Group], args: argparse.Namespace) -> None:
    advantages = fastpref.group_advantages(torch.stack([group.rewards for group in groups])).flatten().to(model.device)
    prompts, responses = [group.prompt for group in groups], [group.responses for group in groups]
    num_tokens = sum(len(response) for own in responses for response in own)

    def loss_fn(batch: hf.MicroBatch, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        # With one update for each batch of rollouts, the policy that sampled them is this one.
        own = advantages[batch.indices]
        return fastpref.rlpr_loss(
            logprobs, logprobs.detach(), own, batch.mask, entropy=entropy, num_tokens=num_tokens
        ).loss

    # However few rollouts fit in a micro-batch, the worked examples and each question are fed at most twice.
    with hf.MicroBatches(model, prompts, responses, max_tokens=args.batch_tokens) as step:
        for batch in step:
            output = hf.model_loss(model, batch, partial(loss_fn, batch), entropy=True, temperature=args.temperature)
            output.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main(args: argparse.Namespace) -> None:
    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists() != args.resume:
        raise SystemExit(
            f"{checkpoint} " + ("is missing." if args.resume else "exists: add --resume, or change --out.")
        )
    transformers.set_seed(args.seed)
    rows = load_rows(args, **dict.fromkeys(args.columns, str))
    model, tokenizer = load_model(args)
    scorer = hf.RLPRScorer(model, tokenizer, mode=MODE, temperature=args.temperature)
    questions = [(row[args.columns[0]], row[args.columns[1]]) for row in rows] or sums(args.questions)
    tasks = [Task(scorer.tokenize(SHOWN + hf.rlpr_prompt(text, mode=MODE)), answer) for text, answer in questions]
    std_filter = fastpref.StdFilter(ema_start=1, filter_start=3)  # the paper's 6 and 11 suit a longer run
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.01, fused=True)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "filter": std_filter, "scorer": scorer}
    history: list[tuple[float, float]] = []
    if args.resume:
        saved = torch.load(checkpoint, map_location="cpu")
        history = saved["history"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    else:
        print(f"Scoring the baselines of {len(tasks)} questions with the initial weights", flush=True)
        scorer.baselines(*zip(*tasks, strict=True))

    args.out.mkdir(parents=True, exist_ok=True)
    for step in (progress := trange(len(history) + 1, args.steps + 1, initial=len(history), total=args.steps)):
        transformers.set_seed(args.seed + step)  # so that a resumed run draws the same samples
        sampled: list[Group] = []
        kept: list[Group] = []
        for _ in range(MOST_ROUNDS):
            groups = roll_out(model, scorer, random.choices(tasks, k=args.prompts - len(kept)), args)
            keep = std_filter.keep(torch.stack([group.rewards for group in groups]))
            sampled += groups
            kept += [group for group, wanted in zip(groups, keep, strict=True) if wanted]
            if len(kept) == args.prompts:
                break
        if kept:
            update(model, optimizer, kept, args)
        std_filter.step()
        history.append((torch.cat([group.rewards for group in sampled]).mean().item(), len(kept) / len(sampled)))
        scorable = torch.cat([group.scorable for group in sampled]).float().mean().item()
        progress.set_postfix(reward=history[-1][0], kept=history[-1][1], scorable=scorable)
        if step % args.save_every == 0 or step == args.steps:
            state = {name: part.state_dict() for name, part in parts.items()} | {"history": history}
            torch.save(state, draft := checkpoint.with_suffix(".partial"))
            draft.replace(checkpoint)  # the earlier one stays whole until this one is

    print("Mean reward by step:", *(f"{reward:.3f}" for reward, _ in history))
    axes = Figure(layout="constrained").subplots()
    axes.plot(range(1, len(history) + 1), history, marker="o", label=["mean reward", "share of prompts kept"])
    axes.set(xlabel="step")
    axes.legend()
    axes.figure.savefig(plot := args.out / "reward.png")
    print(f"Wrote {plot} and {checkpoint}")


if __name__ == "__main__":
    parser = make_parser(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", out="rlpr", steps=12, lr=1e-5)
    parser.add_argument("--columns", nargs=2, default=["question", "answer"], help="default: question answer")
    parser.add_argument("--questions", type=count, default=48, help="to make, without --data (default: 48)")
    parser.add_argument("--prompts", type=count, default=4, help="in an update (default: 4)")
    parser.add_argument("--rollouts", type=count, default=4, help="of each prompt (default: 4)")
    parser.add_argument("--new-tokens", type=count, default=32, help="the most in a response (default: 32)")
    parser.add_argument("--batch-tokens", type=count, default=1024, help="in a micro-batch (default: 1024)")
    parser.add_argument("--temperature", type=float, default=0.6, help="default: 0.6")
    parser.add_argument("--save-every", type=count, default=4, metavar="STEPS", help="default: 4")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out, up to --steps")
    main(parser.parse_args())
