"""A fused call shares its model with other threads, copies, interrupts and later changes."""

import copy
import gc
import linecache
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from fastpref import hf
from fastpref.hf._model.handle import ModelHandle
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import IDS, PAIRS, V, own_logprobs, own_pair_logprobs, snapshot, tiny


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def packed(model):
    return torch.stack(hf.pair_logprobs(model, *PAIRS))


def padded(model):
    return hf.model_logprobs(model, IDS, IDS)


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def checkpointed(model, how):
    if how == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    return model.train()


@pytest.mark.parametrize("call", [padded, packed])
def test_other_threads_and_copies_in_the_middle_of_a_call(call):
    model, main, seen = tiny("granite"), threading.current_thread(), []
    expected = model(IDS).logits, padded(model), packed(model)

    def meanwhile():
        twin = copy.deepcopy(model)
        seen.extend((each(IDS).logits, padded(each), packed(each)) for each in (model, twin))

    def pause(*unused):
        if threading.current_thread() is main and torch.is_grad_enabled():
            on_another_thread(meanwhile)

    model.model.layers[1].register_forward_pre_hook(pause)
    assert_values(call(model), expected[1 if call is padded else 2])
    assert len(seen) == 2
    for found in seen:
        assert all(map(torch.equal, found, expected))


def test_the_model_is_never_written_to():
    model, during = tiny("gpt2").train(), []
    model.transformer.ln_f.register_forward_hook(lambda *unused: during.append(on_another_thread(state)))

    def state():
        return snapshot(model), model.config._attn_implementation

    before = state()
    padded(model), packed(model)
    assert during
    assert all(each == before for each in (*during, state()))
    assert b"fastpref" not in pickle.dumps(model.lm_head)


def test_trials_draw_no_random_numbers():
    model = tiny("gpt2").train()
    model.transformer.register_forward_hook(lambda *unused: torch.rand(1).new_zeros(()).item() or None)
    torch.manual_seed(1)
    found = padded(model)
    torch.manual_seed(1)
    assert_values(found, own_logprobs(model(IDS).logits))


def test_evaluation_is_for_one_thread():
    model = tiny("gpt2")
    expected = model(IDS).logits
    model.train()
    ours, theirs = ModelHandle.of(model).evaluate(
        lambda: (model(IDS).logits, on_another_thread(lambda: model(IDS).logits))
    )
    assert torch.equal(ours, expected)
    assert not torch.equal(theirs, expected)
    assert all(module.training for module in model.modules())
    assert "training" not in vars(torch.nn.Dropout)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "wrapper"])
def test_recomputation_on_another_thread_beside_a_plain_pass(how):
    model = tiny()
    (own_pair_logprobs(model).sum() + model(IDS, use_cache=False).logits.mean()).backward()
    expected = gradient(model)
    model.zero_grad()
    checkpointed(model, how)
    on_another_thread((packed(model).sum() + model(IDS, use_cache=False).logits.mean()).backward)
    assert_gradient(gradient(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant"])
def test_an_interrupt_at_any_line_of_ours(how):
    model = checkpointed(tiny(num_hidden_layers=1), how)
    logits, pairs, before, visited = model(IDS).logits, packed(model), snapshot(model), set()

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        # A real interrupt cannot come between a `with` block's last line and the release of its lock.
        if "fastpref/hf/_model" not in place[0] or linecache.getline(*place).strip().startswith("with _"):
            return trace if "fastpref/hf/_model" in place[0] else None
        if event == "line" and place not in visited:
            visited.add(place)
            raise KeyboardInterrupt
        return trace

    while True:
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            packed(model).sum().backward()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert torch.equal(model(IDS).logits, logits)
        assert snapshot(model) == before
    assert len(visited) > 100
    assert torch.equal(packed(model), pairs)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant"])
def test_an_interrupt_in_a_checkpointed_backward(how):
    model = checkpointed(tiny(), how)
    logits, loss = model(IDS).logits, packed(model).sum()

    def interrupt(*unused):
        raise KeyboardInterrupt

    with model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert torch.equal(model(IDS).logits, logits)


def test_a_pass_is_freed_without_the_cycle_collector():
    model, states = tiny(), []
    model.model.norm.register_forward_hook(lambda module, arguments, output: states.append(weakref.ref(output)))
    packed(model)
    states.clear()
    gc.disable()
    try:
        packed(model)
        assert [each() for each in states] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.config, "final_logit_softcapping", None),
        lambda m: setattr(m.config, "final_logit_softcapping", 3.01),
        lambda m: m.lm_head.register_forward_hook(lambda _, h, z: z * 1.5),
        lambda m: m.lm_head._forward_hooks.clear(),
        lambda m: m.register_forward_hook(lambda _, x, out: type(out)(logits=out.logits * 2)),
        lambda m: m.register_forward_hook(lambda _, x, out: type(out)(logits=out.logits[..., : V - 1])),
        lambda m: m.resize_token_embeddings(V + 9, mean_resizing=False),
    ],
)
@pytest.mark.parametrize("call", [padded, packed])
def test_a_change_after_the_first_call(change, call):
    model = tiny("gemma2")
    model.lm_head.register_forward_hook(lambda _, h, z: z * 0.5)
    call(model)
    change(model)
    assert_values(call(model), own_logprobs(model(IDS).logits) if call is padded else own_pair_logprobs(model))


def test_a_slight_scale_that_is_removed():
    model = tiny()
    with model.lm_head.register_forward_hook(lambda _, h, z: z * 1.001):
        padded(model)
    assert_values(padded(model), own_logprobs(model(IDS).logits))


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, h, z: z.index_fill(-1, torch.tensor([7]), -torch.inf),
        lambda _, h, z: z + (torch.arange(V) == 7) * 0.01,
        lambda _, h, z: z + h[0].sum(-1, keepdim=True) * torch.arange(V),
        lambda _, h, z: z * 2 if torch.is_grad_enabled() else z,
    ],
)
def test_a_later_hook_that_cannot_be_reproduced_is_refused(hook):
    padded(model := tiny().train())
    model.lm_head.register_forward_hook(hook)
    with pytest.raises(ValueError, match="cannot reproduce the head"):
        padded(model)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_learned_scale_is_refused_while_it_wants_a_gradient(early, frozen):
    model, log_scale, scales = tiny().requires_grad_(not frozen), torch.tensor(0.3), []
    model.register_forward_pre_hook(lambda *unused: scales.append(log_scale.exp()))
    model.lm_head.register_forward_hook(lambda _, h, z: z * (scales[-1] if early else log_scale.exp()))
    assert_values(padded(model), own_logprobs(model(IDS).logits))
    log_scale.requires_grad_()
    with pytest.raises(ValueError, match="learned scale"):
        padded(model)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_added_after_the_first_call(kind):
    import peft

    padded(model := tiny()), packed(model)
    model = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_values(padded(model), own_logprobs(model(IDS, attention_mask=torch.ones_like(IDS)).logits))
    assert_values(packed(model), own_pair_logprobs(model))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["whole", "layers"])
@pytest.mark.parametrize("call", [padded, packed])
def test_a_compiled_model_stops_compiling(call, part):
    torch.compiler.reset()
    model, graphs = tiny("granite"), []
    if part == "whole":
        checkpointed(model, "non-reentrant")
    logits, expected = model(IDS).logits, call(model)
    expected.sum().backward()
    expected_gradient = gradient(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled, counts = torch.compile(model, backend=backend) if part == "whole" else model, []
    if part == "layers":
        for layer in model.model.layers:
            layer.compile(backend=backend)
    for _ in range(3):
        model.zero_grad()
        assert_values(found := call(compiled), expected)
        found.sum().backward()
        assert_gradient(gradient(model), expected_gradient)
        counts.append(torch._dynamo.utils.counters["frames"]["total"])
    assert graphs
    assert counts[1] == counts[2]
    assert_values(compiled(IDS, use_cache=False).logits, logits)


@pytest.mark.slow
def test_other_models_still_compile_whole_and_export():
    packed(tiny("gpt2").train())
    torch.compiler.reset()
    model = tiny("gpt2")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(IDS, use_cache=False).logits, model(IDS).logits)
    assert not torch.equal(compiled.train()(IDS, use_cache=False).logits, model.eval()(IDS).logits)
    layers = torch.nn.Sequential(torch.nn.Embedding(V, 4), torch.nn.Linear(4, 4), torch.nn.Dropout()).eval()
    script = getattr(torch.jit, "script", torch.fx.symbolic_trace)  # which later releases have removed
    for convert in (script, torch.fx.symbolic_trace, lambda x: torch.export.export(x, (IDS,)).module()):
        assert torch.equal(convert(layers)(IDS), layers(IDS))


@pytest.mark.slow
def test_evaluation_reaches_compiled_layers():
    torch.compiler.reset()
    model = tiny("gpt2")
    expected = model(IDS).logits
    layers = model.train().transformer.h
    layers[0].compile(backend="eager")
    layers[1] = torch.compile(layers[1], backend="eager")
    with torch.no_grad():
        assert not torch.equal(model(IDS, use_cache=False).logits, expected)
    assert_values(ModelHandle.of(model).evaluate(lambda: model(IDS, use_cache=False).logits), expected)
