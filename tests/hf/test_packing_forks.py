"""Recurrent state forked down the prefix tree: in one mixer, and in whole models."""

import sys

import pytest
import torch

from fastpref import hf
from fastpref.hf._compat import IS_VERSION_4
from fastpref.hf._tree import forks
from fastpref.hf._tree.forks import Forks
from tests.hf import test_carry as carrying
from tests.hf.test_packing_tree import tree_of
from tests.support.helpers import assert_gradient, assert_values
from tests.support.packing import HYBRIDS, assert_exact, build, distinct_prefixes, padded, random_rows

PROMPTS = [[*range(10, 80)], [*range(100, 177)]]  # longer than a branch scans again
ROWS = [
    PROMPTS[0] + [1, 2, 3],
    PROMPTS[1] + [4],
    PROMPTS[0] + [1, 5],
    PROMPTS[0] + [6] * 9,
    PROMPTS[1] + [7, 8],
    [9, 9],
]


def hybrid(family, **changes):
    """A model and its mixer, with a long memory, so that a wrong state shows."""
    if IS_VERSION_4 and family in ("granitemoehybrid", "nemotron_h"):
        pytest.skip("Mamba2's scan is no function of its own in Transformers 4")
    model = build(family, initializer_range=0.2, max_position_embeddings=512, **changes).train()
    mixer = next(x for x in model.modules() if hasattr(x, "out_proj") and {"conv", "conv1d"} & x._modules.keys())
    if hasattr(mixer, "A_log"):
        mixer.A_log.data.fill_(-4)
        mixer.time_step_limit = (0.5, 1.2)
    return model, mixer


@pytest.fixture(scope="module", params=HYBRIDS)
def mixer(request):
    return hybrid(request.param)[1]


def in_rows(mixer, tree, x):
    """Each node's output, from the first row that has it."""
    rows = [tree.nodes[start : start + length] for start, length in zip(tree.starts, tree.lengths, strict=True)]
    return torch.cat([mixer(x[:, row])[:, shared:] for row, shared in zip(rows, tree.shared, strict=True)], 1)


def assert_same(mixer, x, actual, expected):
    assert_values(actual, expected, 1e-4)
    grad, inputs = torch.randn_like(expected), [x, *mixer.parameters()]
    for ours, truth in zip(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)), strict=True):
        assert_gradient(ours, truth, 1e-3)


@pytest.mark.parametrize("replay", [0, 3, 64])
def test_a_forked_mixer_equals_whole_rows(mixer, replay):
    for seed in range(3):
        tree = tree_of(random_rows(seed, count=8, longest=12))
        x = torch.randn(1, tree.num_tokens, mixer.out_proj.out_features, requires_grad=True)
        assert_same(mixer, x, Forks(tree, replay=replay)(mixer, mixer.forward, x), in_rows(mixer, tree, x))


def test_rollouts_that_begin_alike_take_two_calls():
    tree = tree_of([[0] * 200 + [1] * rollout + [2 + rollout] * 40 for rollout in range(8)])
    shapes = []

    def running_sum(x, gate, state):
        shapes.append(tuple(x.shape))
        sums = (x * gate).cumsum(1) + (0 if state is None else state[:, None])
        return sums, sums[:, -1]

    ones = torch.ones(1, tree.num_tokens)
    assert Forks(tree).scan(None, running_sum, [ones], [ones])[0].tolist() == (tree.positions + 1).tolist()
    assert shapes == [(1, 200), (8, 47)]


def seen_by(model, mixer):
    """The rows and tokens that the mixer's last projection is given, once the trials are over."""
    shapes, batch = [], padded(ROWS, device=model.device)
    with mixer.out_proj.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2]))):
        for _ in range(2):
            shapes.clear()
            hf.model_logprobs(model, *batch, pack=True)
    return shapes


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_runs_its_mixers_once_on_the_tree(family, reentrant, device):
    model, mixer = hybrid(family, device=device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    cls = type(mixer)
    before = dict(vars(sys.modules[cls.__module__])), dict(vars(cls)), set(vars(mixer))
    assert_exact(model, ROWS)
    assert seen_by(model, mixer) == [(1, distinct_prefixes(ROWS))]
    assert before == (vars(sys.modules[cls.__module__]), vars(cls), set(vars(mixer)))


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_states_are_carried_across_micro_batches(family, device):
    model, _ = hybrid(family, device=device)
    true, turns = carrying.expected(model, carrying.PROMPTS, carrying.GROUPS), carrying.agent_tree(len(family))
    assert_gradient(carrying.carried(model, *turns)[0], carrying.expected(model, *turns), 1e-4)
    for reentrant in (None, False, True):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found, fed = carrying.carried(model)
        assert_gradient(found, true, 1e-4)
        assert fed == carrying.TWICE


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_carried_state_gets_the_gradient_of_the_decay_alone(family):
    model, mixer = hybrid(family)
    model.requires_grad_(False), mixer.A_log.requires_grad_()
    assert_gradient(carrying.carried(model)[0], carrying.expected(model, carrying.PROMPTS, carrying.GROUPS), 1e-4)


def test_a_convolution_s_tail_reaches_back_through_short_stretches():
    model, _ = hybrid("lfm2", conv_L_cache=4)
    rows = [[first, second, *[7] * 40, last] for first in (1, 2) for second in (3, 4) for last in (5, 6, 8)]
    found, fed = carrying.carried(model, [carrying.SYSTEM], [rows])
    assert_gradient(found, carrying.expected(model, [carrying.SYSTEM], [rows]), 1e-4)
    assert fed <= 2 * (len(carrying.SYSTEM) + distinct_prefixes(rows))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["forgets its state", "takes none", "has another name"])
def test_a_kernel_that_cannot_fork_gets_whole_rows(fault, monkeypatch):
    model, mixer = hybrid("qwen3_5_text")
    modeling = sys.modules[type(mixer).__module__]
    kernel = modeling.torch_chunk_gated_delta_rule

    def faulty(*inputs, initial_state=None, **options):
        if fault == "takes none" and initial_state is not None:
            raise NotImplementedError
        return kernel(*inputs, **options)

    if fault == "has another name":
        monkeypatch.delitem(forks._KERNELS, "torch_chunk_gated_delta_rule")
    else:
        monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", faulty)
    assert_exact(model, ROWS)
    assert sum(rows for rows, _ in seen_by(model, mixer)) == len(ROWS)
