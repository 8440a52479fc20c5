import inspect
from functools import partial
from types import SimpleNamespace

from fastpref._engine import backends


def count_matmuls(monkeypatch):
    """Multiply-adds over the vocabulary on any backend from now on, as a function of the unit to count them in."""
    counts, load = [], backends.load

    def counted(*arguments, **options):
        backend = load(*arguments, **options)
        steps = {name: getattr(backend, name) for name in dir(backend)}
        for name, size in sizes.items():
            steps[name] = partial(counting, steps[name], size)
        return SimpleNamespace(**steps)

    def counting(step, size, *arguments, **options):
        counts.append(size(**inspect.signature(step).bind(*arguments, **options).arguments))
        return step(*arguments, **options)

    sizes = {
        "scan": lambda head, rows, **others: head.weight.numel() * rows.n,
        "logit_grads": lambda head, rows, **others: head.weight.numel() * rows.n,
        "scan_top": lambda head, rows, **others: head.weight.numel() * rows.n,
        "scan_both": lambda heads, rows, **others: 2 * heads.policy.weight.numel() * rows.n,
        "multiply_into": lambda a, b, **others: a.numel() * b.shape[1],
    }
    monkeypatch.setattr(backends, "load", counted)
    return lambda weight, labels: sum(counts) / weight.numel() / int((labels != -100).sum())
