"""The operators inside the rest of PyTorch."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fastpref
from fastpref import reference
from tests.support.helpers import assert_gradient, assert_matches, assert_values, problem


class OperatorCalls(TorchDispatchMode):
    """Records the calls of our operators, so that no test depends on the order of their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fastpref":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def with_ids(y):
    """Three ids a token: another, the label and padding."""
    return torch.stack([y.abs() // 2, y.clamp(min=-1), y * 0 - 1], -1)


LOSSES = {
    "statistics": lambda h, w, y, **o: sum(fastpref.token_stats(h, w, y, **o)[:2]).sum(),
    "packed": lambda h, w, y, **o: fastpref.sequence_logprobs(
        h[0], w, y[0], cu_seqlens=torch.tensor([0, 2, y.shape[1]]), **o
    ).prod(),
    "dpo": lambda h, w, y, **o: fastpref.linear_dpo_loss(h, w, y, ref_hidden=h.detach() * 0.9, **o).loss,
    "frozen": lambda h, w, y, **o: fastpref.linear_dpo_loss(h, w.detach(), y, reference_free=True, **o).loss,
    "rlpr": lambda h, w, y, **o: fastpref.linear_rlpr_loss(h, w, y, y * 0 - 8.0, h.detach()[:, 0, 0], **o).loss,
    "ids": lambda h, w, y, **o: fastpref.gather_logprobs(h, w, with_ids(y), **o).square().mean(),
    "support": lambda h, w, y, **o: fastpref.token_logprobs(h, w, y, support=with_ids(y), **o).sum(),
    "custom": lambda h, w, y, **o: fastpref.linear_loss(h, w, y, lambda x, e: (x * e).mean(), entropy=True, **o).loss,
    "divergence": lambda h, w, y, **o: sum(
        fastpref.token_divergence(h, w, y, fastpref.ReferenceHead(h * 0.9, w), kind="jsd", **o)
    ).sum(),
    "distil": lambda h, w, y, **o: (
        fastpref.linear_divergence_loss(
            h, w, y, fastpref.ReferenceHead(h * 0.9, w), lambda t: t.divergence.mean(), **o
        ).loss
    ),
    "top": lambda h, w, y, **o: fastpref.gather_logprobs(
        h, w, fastpref.topk_logprobs(h, w, 3, mask=y >= 0, **o).ids, **o
    ).mean(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["statistics", "frozen", "top", "support", "divergence"])
def test_opcheck(device, name):
    """On the calls of a compiled graph, which must be reproducible down to their padding."""
    torch.compiler.reset()
    recorder = OperatorCalls()

    def recording(graph, inputs):
        def run(*arguments):
            with recorder:
                return graph(*arguments)

        return run

    loss = torch.compile(LOSSES[name], backend=recording)(*problem(2, 3, device=device, ignored=0.3))
    with recorder:
        loss.backward()
    assert any("backward" in operator.name() for operator, _ in recorder.calls)
    for operator, arguments in recorder.calls:
        assert torch.Tag.cudagraph_unsafe in operator.tags
        if "backward" in operator.name():
            arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def assert_same(first, second, *inputs):
    losses = first(*inputs), second(*inputs)
    assert_values(*losses)
    grads = [torch.autograd.grad(loss, inputs[:2], materialize_grads=True) for loss in losses]
    for actual, expected in zip(*grads, strict=True):
        assert_gradient(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_compiles_whole(device, name):
    torch.compiler.reset()
    eager = LOSSES[name]
    compiled = torch.compile(eager, fullgraph=True, backend="inductor" if name == "dpo" else "aot_eager")
    assert_same(compiled, eager, *problem(4, 6, device=device, ignored=0.25))


@pytest.mark.slow
def test_new_lengths_and_masks_do_not_recompile():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(LOSSES["dpo"], fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for tokens in range(2, 202, 5):
        inputs = problem(2, tokens, ignored=0.25)
        assert_values(compiled(*inputs, workspace_mib=0.2), LOSSES["dpo"](*inputs))
    assert len(graphs) <= 3


@pytest.mark.slow
def test_a_compiled_call_still_checks_labels():
    hidden, weight, labels = problem(4)
    with pytest.raises(ValueError, match="V=300"):
        torch.compile(fastpref.token_logprobs, fullgraph=True, backend="aot_eager")(hidden, weight, labels + 300)
    with pytest.raises(ValueError, match="not in its support"):
        torch.compile(fastpref.token_logprobs, fullgraph=True, backend="aot_eager")(
            hidden, weight, labels, support=(labels[:, None] + 1) % 300
        )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("workspace_mib", [0.03, 640])
def test_gradient_checkpointing(backend, device, reentrant, workspace_mib):
    hidden, weight, labels = problem(4, 6, device=device)
    loss_of = partial(LOSSES["dpo"], backend=backend, workspace_mib=workspace_mib)
    expected = torch.autograd.grad(loss_of(hidden, weight, labels), (hidden, weight))
    checkpoint(loss_of, hidden, weight, labels, use_reentrant=reentrant).backward()
    assert all(map(torch.equal, (hidden.grad, weight.grad), expected))


@pytest.mark.parametrize("name", LOSSES)
def test_inference_mode(backend, device, name):
    inputs = problem(4, 6, device=device)
    with torch.inference_mode():
        found = LOSSES[name](*inputs, backend=backend, workspace_mib=0.03)
    assert_values(found, LOSSES[name](*inputs, backend="torch"))


def test_tied_weights(backend, device):
    _, weight, labels = problem(9, device=device)

    def of(function, **options):
        return lambda tied: function(tied[labels.roll(1)], tied, labels, **options)

    assert_matches(of(fastpref.token_logprobs, backend=backend), of(reference.token_logprobs), weight)


def test_a_second_derivative_is_refused():
    hidden, weight, labels = problem(4)
    (grad,) = torch.autograd.grad(fastpref.token_logprobs(hidden, weight, labels).sum(), hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("name", LOSSES)
def test_forward_mode_and_torch_func_are_refused(name):
    hidden, weight, labels = problem(2, 3)
    loss_of = partial(LOSSES[name], w=weight, y=labels)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="hidden has a tangent"):
        loss_of(forward_ad.make_dual(hidden, hidden))
    for transformed in (torch.func.grad(loss_of), torch.func.jacfwd(loss_of), lambda h: torch.vmap(loss_of)(h[None])):
        with pytest.raises(NotImplementedError, match=r"torch\.func transform"):
            transformed(hidden)


def test_a_tangent_of_the_weight_is_refused_without_gradients_too():
    hidden, weight, labels = problem(3)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="weight has a tangent"):
        fastpref.token_logprobs(hidden, forward_ad.make_dual(weight, weight), labels)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values_give_shapes(name, kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        hidden, weight = torch.empty(2, 3, 8, requires_grad=True), torch.empty(300, 8, requires_grad=True)
        loss = LOSSES[name](hidden, weight, torch.zeros(2, 3, dtype=torch.long))
        loss.backward()
    assert (loss.shape, loss.dtype, hidden.grad.shape) == ((), torch.float32, hidden.shape)
    assert loss.is_meta if kind == "meta" else isinstance(loss, FakeTensor)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["statistics", "rlpr", "support"])
def test_a_new_temperature_at_each_step_compiles_no_new_graph(name):
    torch.compiler.reset()
    counter, inputs = CompileCounterWithBackend("aot_eager"), problem(2, 3)
    compiled = torch.compile(LOSSES[name], fullgraph=True, backend=counter)
    for step in range(12):
        assert_same(*(partial(each, temperature=1.5 - step / 10) for each in (compiled, LOSSES[name])), *inputs)
    assert counter.frame_count == 2  # PyTorch takes a number to be constant until it has seen it change
