"""`pack=True`, `model_loss`, further ids and supports, against each model's own logits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpref import hf
from fastpref._tools.verify.cases import schedules_run
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._scoring.heads import score_padded
from fastpref.hf._scoring.request import of_labels
from fastpref.hf._scoring.run import run
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import V, tiny, with_lora
from tests.support.packing import fed

PROMPT = [5, 6, 7, 8]
ROWS = [[*PROMPT, 9, 10, 11], [20, 21, 22], [*PROMPT, 9, 12], [20, 21, 23, 24, 25]]
PAIR_OF_ROW = torch.tensor([[0], [1], [0], [1]])


def batch(rows=ROWS, left=(0, 0, 0, 0), width=8):
    """Ids, labels and mask. No row's first two tokens have a label."""
    ids, labels = torch.zeros(len(rows), width).long(), torch.full((len(rows), width), -100)
    for index, (row, start) in enumerate(zip(rows, left, strict=False)):
        ids[index, start : start + len(row)] = torch.tensor(row)
        labels[index, start + 2 : start + len(row)] = torch.tensor(row[2:]).long()
    return ids, labels, (ids != 0).long()


def one_by_one(model, ids, mask, temperature=1.0):
    """`[B, T − 1, V]` log-probs."""
    logits = torch.zeros(*ids.shape, V)
    for index, real in enumerate(mask.bool()):
        logits[index, real] = model(input_ids=ids[index, real][None], use_cache=False).logits[0]
    return (logits[:, :-1] / temperature).log_softmax(-1)


def at_labels(logprobs, labels):
    """The labels' log-probs and the entropy."""
    scored, entropy = labels[:, 1:] != -100, -(logprobs.exp() * logprobs).sum(-1)
    return logprobs.gather(2, labels[:, 1:, None].clamp(min=0))[..., 0] * scored, entropy * scored


def assert_same_gradients(found, expected, *leaves):
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    ours, theirs = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in (found, expected))
    assert_gradient(*(torch.cat([grad.flatten() for grad in grads]) for grads in (ours, theirs)), 1e-4)


def pairwise(logprobs, entropy=None, beta=0.3):
    sums = logprobs.sum(1)
    loss = -torch.nn.functional.logsigmoid(beta * (sums[:2] - sums[2:])).sum()
    return loss if entropy is None else loss - 0.1 * entropy.square().sum()


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.lists(st.integers(2, 3), min_size=1, max_size=6), st.integers(0, 2)), min_size=1, max_size=5),
    st.integers(0, 99),
)
def test_packing_any_rows_with_any_padding_and_any_labels(rows, seed):
    torch.manual_seed(seed)
    model, (ids, labels, mask) = tiny(num_hidden_layers=1), batch(*zip(*rows, strict=True))
    labels = torch.where((labels == -100) | (torch.rand(ids.shape) < 0.3), -100, labels + torch.randint(2, ids.shape))
    stats = hf.model_stats(model, ids, labels, mask, pack=True, temperature=0.7)
    expected = at_labels(one_by_one(model, ids, mask, 0.7), labels)
    assert_values(torch.stack(stats[:2]), torch.stack(expected), 1e-4)
    assert stats.is_top1.dtype == torch.bool


def test_packing_feeds_and_scores_each_token_once():
    ids, labels, mask = batch()
    model, scored = tiny(), []
    request = of_labels(ModelHandle.of(model), {"input_ids": ids, "attention_mask": mask}, labels, pack=True)

    def head(inputs, targets):
        scored[:] = inputs.labels.tolist()
        return [inputs.hidden]

    assert fed(model, lambda: run(request, head)) == [(1, 14)]
    assert sorted(scored) == [*range(7, 13), *range(22, 26)]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("loss_fn", "units"), [(pairwise, PAIR_OF_ROW), (lambda x: x.sum(1).square().sum(), None)])
def test_a_trainable_head_takes_the_single_pass(loss_fn, units, pack):
    """Packed rows that share a scored token are one unit, even if the caller has declared two."""
    rows = [[first, first + 1, first + 2, *range(start, start + 20)] for start in (30, 60) for first in (5, 10)]
    model, (ids, labels, mask) = tiny(vocab_size=4000, num_hidden_layers=1), batch(rows, width=23)
    with schedules_run() as ran:
        found = hf.model_loss(model, ids, labels, loss_fn, mask, pack, units=units, workspace_mib=1.2).loss
    assert ran == ["single_pass"]
    assert_same_gradients(found, loss_fn(hf.model_logprobs(model, ids, labels, mask)), *model.parameters())


@pytest.mark.filterwarnings("ignore:.*without shared")
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("units", [None, PAIR_OF_ROW, PAIR_OF_ROW.expand(4, 8), PAIR_OF_ROW.expand(4, 7)])
@pytest.mark.parametrize(("family", "pack"), [("gemma2", False), ("gemma2", True), ("bloom", True)])
def test_a_loss_and_its_own_parameter(family, pack, units, entropy):
    model, beta, (ids, labels, mask) = tiny(family), torch.tensor(0.3, requires_grad=True), batch()

    def loss_fn(*values):
        return pairwise(*values, beta=beta)

    found = hf.model_loss(model, ids, labels, loss_fn, mask, pack, units=units, entropy=entropy, workspace_mib=0.01)
    expected = at_labels(one_by_one(model, ids, mask), labels)[: 1 + entropy]
    assert_values(found.loss, loss_fn(*expected), 1e-4)
    assert_values(torch.stack(found[1 : 2 + entropy]), torch.stack(expected), 1e-4)
    assert (found.entropy is None) != entropy
    assert_same_gradients(found.loss, loss_fn(*expected), beta, *model.parameters())


@pytest.mark.filterwarnings("ignore:.*without shared")
def test_a_loss_over_several_buckets():
    model, passes = tiny("bloom"), []
    ids, labels, mask = batch([list(range(2, 2 + size)) for size in (190, 3, 4, 5)], width=190)
    model.register_forward_hook(lambda *unused: passes.append(torch.is_grad_enabled()))
    found = hf.model_loss(model, ids, labels, pairwise, mask, pack=True, entropy=True)
    assert sum(passes) > 1
    expected = pairwise(*at_labels(one_by_one(model, ids, mask), labels))
    assert_values(found.loss, expected, 1e-4)
    assert_same_gradients(found.loss, expected, *model.parameters())


@pytest.mark.parametrize("pack", [False, True])
def test_the_loss_function_may_call_the_model(pack):
    model, (ids, labels, mask) = with_lora(tiny(), modules_to_save=["lm_head"]), batch()

    def loss_fn(logprobs):
        with torch.no_grad():
            reference = at_labels(one_by_one(model, ids, mask), labels)[0]
        return pairwise(logprobs - 0.5 * reference)

    found = hf.model_loss(model, ids, labels, loss_fn, mask, pack, units=PAIR_OF_ROW).loss
    assert_same_gradients(found, loss_fn(at_labels(one_by_one(model, ids, mask), labels)[0]), *model.parameters())


@pytest.mark.parametrize("pack", [False, True])
def test_further_ids_and_a_support_in_one_pass(pack):
    model, passes, (ids, labels, mask) = tiny("granite"), [], batch()
    support = torch.cat([ids[..., None], torch.randperm(V - 30)[:96].view(4, 8, 3) + 30], 2)
    support[:, 1::2, -1] = -1
    further, scored = support[..., [1, 3, 1]], (labels[:, 1:] != -100)[..., None]
    inputs = {"input_ids": ids, "attention_mask": mask}
    model.register_forward_hook(lambda *unused: passes.append(1))
    score_padded(handle := ModelHandle.of(model), inputs, labels, stats=False, pack=pack)
    for within in (None, support):
        passes.clear()
        found = score_padded(handle, inputs, labels, stats=True, pack=pack, ids=further, support=within)
        assert len(passes) == 1
        logprobs = one_by_one(model, ids, mask)
        entropy = at_labels(logprobs, labels)[1]
        if within is not None:
            drawn = logprobs.gather(2, within[:, 1:].clamp(min=0)).masked_fill(within[:, 1:] < 0, -torch.inf)
            logprobs = logprobs - drawn.logsumexp(2, keepdim=True)
        gathered = logprobs.gather(2, further[:, 1:].clamp(min=0)) * (scored & (further[:, 1:] >= 0))
        own = at_labels(logprobs, labels)[0]
        assert_values(found.gathered, gathered, 1e-4)
        assert_values(torch.stack(found.values[:2]), torch.stack([own, entropy]), 1e-4)
        assert_values(hf.model_logprobs(model, ids, labels, mask, pack=pack, support=within), own, 1e-4)
        assert_values(hf.model_loss(model, ids, labels, pairwise, mask, pack, support=within).loss, pairwise(own), 1e-4)
        losses = found.gathered.sin().sum() + pairwise(*found.values[:2]), gathered.sin().sum() + pairwise(own, entropy)
        assert_same_gradients(*losses, *model.parameters())


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_fn": lambda logprobs: logprobs.sum(1)}, "must return a scalar"),
        ({"loss_fn": 3}, "must be a function"),
        ({"units": torch.arange(4)}, "units must broadcast"),
        ({"units": torch.ones(4, 1)}, "integer"),
        ({"support": torch.zeros(4, 7, 2).long()}, "Do not shift"),
        ({"support": torch.zeros(4, 8, 2).long()}, "not in its support"),
        ({"unit": PAIR_OF_ROW}, "unit is neither"),
    ],
)
def test_bad_arguments(changes, message, pack):
    ids, labels, mask = batch()
    with pytest.raises((ValueError, TypeError), match=message):
        hf.model_loss(tiny(), ids, labels, **{"loss_fn": pairwise, "attention_mask": mask, "pack": pack} | changes)
