"""Random trees of token sequences."""

import numpy as np


def random_rows(seed, count=6, longest=9, vocabulary=200):
    """Each row continues a prefix of an earlier one. Some are duplicates, and some are prefixes of others."""
    random, rows = np.random.default_rng(seed), [[]]
    for _ in range(count):
        parent = rows[random.integers(len(rows))]
        kept = len(parent) if random.random() < 0.3 else random.integers(len(parent) + 1)
        added = 0 if kept and random.random() < 0.3 else random.integers(1, longest + 1)
        rows.append(parent[:kept] + random.integers(vocabulary, size=added).tolist())
    return [rows[1:][row] for row in random.permutation(count)]
