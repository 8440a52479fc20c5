"""The launches that a GPU would get for a loss and its backward pass. In a small call, they are most of the time."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import fastpref
from tests.support.helpers import problem

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="counts the interpreter's launches"),
]

_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view", "scalar_tensor", "promote_types")


class Launches(TorchDispatchMode):
    """A Triton kernel, a matmul and a PyTorch operator that is not a view count as one each. Transfers do not count."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fastpref":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **keywords or {})
        if not (operator.is_view or operator.overloadpacket.__name__ in _FREE):
            self.names.append(operator.name())
        return operator(*arguments, **keywords or {})

    def as_one(self, name, function, *arguments, **options):
        self.names.append(name)
        with _disable_current_modes():
            return function(*arguments, **options)


@pytest.mark.parametrize(
    ("method", "frozen", "ignored", "most"),
    [
        ("dpo", False, 0, 25),
        ("dpo", True, 0, 26),
        ("dpo", False, 0.3, 35),
        ("rlpr", False, 0, 47),
        ("rlpr", True, 0, 46),
        ("rlpr", False, 0.3, 57),
    ],
)
def test_a_small_call(monkeypatch, method, frozen, ignored, most):
    executor = pytest.importorskip("triton.runtime.interpreter").GridExecutor
    from fastpref._engine.backends import triton_backend

    launches, launch = Launches(), executor.__call__
    monkeypatch.setattr(executor, "__call__", lambda *a, **o: launches.as_one("kernel", launch, *a, **o))
    monkeypatch.setattr(
        triton_backend, "multiply_into", partial(launches.as_one, "matmul", triton_backend.multiply_into)
    )
    monkeypatch.setattr(triton_backend, "new_operand", lambda like, *shape: like.new_empty(shape))  # as on a GPU
    hidden, weight, labels = problem(4, 4, vocabulary=256, dtype=torch.bfloat16, ignored=ignored)
    inputs, old, advantages = (hidden, weight.requires_grad_(not frozen), labels), labels * 0 - 8.0, torch.randn(4)
    with launches:
        if method == "dpo":
            loss = fastpref.linear_dpo_loss(*inputs, ref_hidden=hidden, backend="triton").loss
        else:
            loss = fastpref.linear_rlpr_loss(*inputs, old, advantages, backend="triton").loss
        torch.autograd.grad(loss, inputs[: 2 - frozen])
    assert launches.names.count("matmul") == 2 - frozen
    assert len(launches.names) <= most, launches.names
