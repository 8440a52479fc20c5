"""Time candidate tiles on this GPU, and print the entry that belongs in kernels/settings.py.

python bench/tune.py [--heads 0.5B 1B 8B] [--tokens 8192] [--rounds 7]
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import torch
from triton.runtime.errors import OutOfResources

from fastpref._engine.backends.triton_backend import LAYOUT
from fastpref._engine.divergence_state import empty_sums
from fastpref._engine.head import padded
from fastpref._engine.two_head_store import as_store, planes, store_bytes
from fastpref._tools.bench.measure import interleaved
from fastpref._tools.bench.work import HEADS
from fastpref.kernels.label_logits import start_state
from fastpref.kernels.operands import Operands, Store
from fastpref.kernels.scan import scan
from fastpref.kernels.scan_both import scan_both
from fastpref.kernels.settings import Tile, Tiles, chip_of

NARROW = [
    *(Tile(128, 256, 64, 8, stages, group) for stages in (3, 4) for group in (8, 16, 32)),
    Tile(128, 256, 32, 8, 6),
    Tile(256, 128, 64, 8, 3, 8),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 128, 32, 8, 4),
]
IN_HALVES = [Tile(128, 256, 64, 8, stages, parts=2) for stages in (3, 4)]
BOTH = [Tile(128, 128, 64, 8, stages) for stages in (3, 4, 5)] + [
    Tile(128, 128, 32, 8, 4),
    Tile(128, 64, 64, 8, 4),
    Tile(128, 64, 64, 4, 3),
]
FLOAT32 = [Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 8, 3), Tile(128, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3)]


def time_tiles(
    kind: str, hidden_size: int, vocab_size: int, tokens: int, rounds: int, device: torch.device
) -> dict[Tile, float]:
    """Each tile that fits this chip, with its time over cuBLAS's for the same product."""
    dtype = torch.float32 if kind == "small" else torch.bfloat16
    hidden = torch.randn(tokens, hidden_size, dtype=dtype, device=device)
    weight = torch.randn(vocab_size, hidden_size, dtype=dtype, device=device) * 3 / hidden_size**0.5
    operands = Operands(hidden, torch.randint(vocab_size, (tokens,), device=device), weight)
    if kind == "softcap":
        operands = operands._replace(out_scale=30.0, tanh_scale=1 / 30)
    state, out = start_state(operands, LAYOUT), hidden.new_zeros(tokens, padded(vocab_size))
    calls: dict[Tile | None, Callable[[], object]] = {
        None: partial(torch.mm, hidden, weight.T, out=out[:, :vocab_size])
    }
    narrow = NARROW if chip_of(device).family == "blackwell" else NARROW + IN_HALVES  # see the note in the table
    run: Callable[..., object] = partial(scan, operands, state, LAYOUT, None if kind == "summing" else out, stats=False)
    if kind == "both":
        buffer = out.new_empty(store_bytes(tokens, vocab_size, dtype), dtype=torch.uint8)
        store = Store(*planes(as_store(buffer, tokens, vocab_size, dtype), dtype, "reverse_kl"))
        ref = operands._replace(hidden=hidden.clone(), weight=weight.clone())
        run = partial(scan_both, operands, ref, empty_sums(state), store, kind="reverse_kl", exact=False)
    for tile in {"small": FLOAT32, "both": BOTH}.get(kind, narrow):
        call = partial(run, tile)
        try:
            call()
        except OutOfResources:
            continue
        calls[tile] = call
    seconds = {tile: median(samples) for tile, samples in interleaved(calls, device, rounds).items()}
    return {tile: value / seconds[None] for tile, value in seconds.items() if tile is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=["0.5B", "1B", "8B"])
    parser.add_argument("--tokens", type=int, default=8192, help="an eighth as many in float32")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")

    device, best = torch.device("cuda"), []
    for kind in Tiles._fields:
        ratios, tokens = defaultdict(list), args.tokens // 8 if kind == "small" else args.tokens
        for name in args.heads:
            for tile, ratio in time_tiles(kind, *HEADS[name], tokens, args.rounds, device).items():
                ratios[tile].append(ratio)
        ranked = sorted(ratios, key=lambda tile: geometric_mean(ratios[tile]))
        print(f"{kind + ', in G':32}", *(f"{name:>6}" for name in args.heads))
        for tile in ranked:
            print(f"  {tuple(tile)!s:30}", *(f"{ratio:6.3f}" for ratio in ratios[tile]))
        best.append(f"    {kind}=Tile{tuple(ranked[0])},")
    print(f'"{chip_of(device).family}": Tiles(  # {torch.cuda.get_device_name()}', *best, "),", sep="\n")


if __name__ == "__main__":
    main()
