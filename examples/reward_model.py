"""Train a reward model with rating margins, save it, load it again, and score pairs that it has not seen.

The default pairs are one-line reviews from templates, rated 1 to 5 by their adjective. The held-out ones have other
subjects and other adjectives. With --data it trains on your pairs (chosen, rejected and optionally prompt), and takes
the margins from the columns that --ratings names.
"""

import argparse
import math
import random

import torch
import transformers
from common import Pair, Row, count, hold_out, load_model, load_rows, make_parser, tokenize_pairs
from matplotlib.figure import Figure
from tqdm import trange

import fastpref
from fastpref import hf

SEEN = {
    1: ["terrible", "awful", "horrible", "disgusting", "atrocious"],
    2: ["poor", "weak", "dull", "disappointing", "bland"],
    3: ["average", "okay", "ordinary", "passable", "adequate"],
    4: ["good", "nice", "pleasant", "solid", "likeable"],
    5: ["excellent", "wonderful", "superb", "brilliant", "amazing"],
}
UNSEEN = {
    1: ["dreadful", "appalling"],
    2: ["boring", "mediocre"],
    3: ["acceptable", "fair"],
    4: ["enjoyable", "fine"],
    5: ["outstanding", "fantastic"],
}


def reviews(subjects: list[str], adjectives: dict[int, list[str]], size: int) -> list[Row]:
    rows = []
    for _ in range(size):
        low, high = sorted(random.sample(list(adjectives), 2))
        texts = [f" It was {random.choice(adjectives[rating])}." for rating in (high, low)]
        prompt = f"How was the {random.choice(subjects)}?"
        rows.append({"prompt": prompt, "chosen": texts[0], "rejected": texts[1], "high": high, "low": low})
    return rows


def with_ratings(rows: list[Row], columns: list[str]) -> list[Row]:
    """With those columns as numbers. In a CSV file they are text."""
    for index, row in enumerate(rows):
        for column in columns:
            try:
                rating = float(row[column])
            except (KeyError, TypeError, ValueError):
                rating = math.nan
            if not math.isfinite(rating):
                raise SystemExit(f"Row {index} needs a number in {column!r}, got {row.get(column)!r:.60}.")
            row[column] = rating
    return rows


def margins(pairs: list[Pair], ratings: list[str] | None) -> torch.Tensor:
    return torch.tensor([float(pair[ratings[0]] - pair[ratings[1]]) if ratings else 0.0 for pair in pairs])


@torch.no_grad()
def gaps(model: hf.RewardModel, pairs: list[Pair]) -> torch.Tensor:
    batches = (hf.collate_pairs(pairs[first : first + 8]) for first in range(0, len(pairs), 8))
    return torch.cat([torch.sub(*model.pair_rewards(batch)) for batch in batches]).cpu()


def main(args: argparse.Namespace) -> None:
    transformers.set_seed(args.seed)
    rows = with_ratings(load_rows(args), args.ratings or [])
    backbone, tokenizer = load_model(args)
    limit = min(args.max_length, backbone.config.max_position_embeddings)
    if rows:
        ratings, (pairs, held) = args.ratings, hold_out(tokenize_pairs(rows, tokenizer, limit), args.held_out)
    else:
        ratings = ["high", "low"]
        pairs = tokenize_pairs(reviews(["meal", "hotel", "film", "trip", "lecture"], SEEN, 500), tokenizer, limit)
        held = tokenize_pairs(reviews(["concert", "novel", "museum"], UNSEEN, args.held_out), tokenizer, limit)

    model, losses = hf.RewardModel(backbone), []
    print(f"{len(pairs)} pairs. Held-out accuracy before training: {(gaps(model, held) > 0).float().mean():.2f}")
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    for _ in (progress := trange(args.steps)):
        batch = random.sample(pairs, min(args.pairs, len(pairs)))
        rewards = model.pair_rewards(hf.collate_pairs(batch))
        loss = fastpref.margin_ranking_loss(*rewards, margins(batch, ratings), center=0.01).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1])

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    found = gaps(hf.RewardModel.from_pretrained(args.out).to(args.device), held)
    print(f"Held-out accuracy of the reloaded model, on {len(held)} pairs: {(found > 0).float().mean():.2f}")

    left, right = Figure(figsize=(9, 3.5), layout="constrained").subplots(1, 2)
    left.plot(range(1, args.steps + 1), losses)
    left.set(xlabel="step", ylabel="loss")
    right.scatter(margins(held, ratings), found, alpha=0.4)
    right.axhline(0, color="0.6")
    right.set(xlabel="rating margin", ylabel="held-out reward gap")
    left.figure.savefig(plot := args.out / "margins.png")
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = make_parser(__doc__, model="distilbert/distilgpt2", out="reward_model", steps=80, lr=5e-5)
    parser.add_argument("--ratings", nargs=2, metavar=("CHOSEN", "REJECTED"), help="columns (default: no margin)")
    parser.add_argument("--pairs", type=count, default=8, help="in a step (default: 8)")
    parser.add_argument("--held-out", type=count, default=200, help="the most pairs to evaluate on (default: 200)")
    parser.add_argument("--max-length", type=count, default=512, help="longer pairs are left out (default: 512)")
    main(parser.parse_args())
