"""All that trials have learnt about each model, and whether it still holds.

Checking that takes the host milliseconds. So a pass starts on what is known, and is confirmed while the device works.
"""

import copy
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fastpref.hf._compat import PreTrainedConfig
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import Transform, head_of, last_hidden, measure
from fastpref.hf._model.overrides import class_of
from fastpref.hf._model.ranks import Groups, largest, shard_groups
from fastpref.hf._tree.layouts import Findings, in_rows
from fastpref.hf._tree.tree import PrefixTree
from fastpref.hf._tree.trial import real_length, text, try_sharing

# Trainers toggle the first three at every step, and saving a model writes the others.
_IGNORED = {"training", "gradient_checkpointing", "use_cache", "architectures", "dtype", "transformers_version"}


@dataclass
class _Known:
    transform: Transform | None = None
    measured_for: object = None  # the size of the head, and the model's scalars
    findings: Findings | None = None
    fingerprint: object = None  # of the model that the findings are about
    settled: bool = False  # whether a pass has been confirmed since; until then, the model is checked beforehand
    groups: Groups = field(default_factory=dict)  # the ranks that share its weights, and so its trials
    warned_of: str | None = None
    noisy: set[object] = field(default_factory=set)  # the states in which its passes draw random numbers


_KNOWN: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()


def _known(handle: ModelHandle) -> _Known:
    if (known := _KNOWN.get(handle.core)) is None:
        if "fla" in sys.modules and handle.device.type == "cuda":  # it tunes its tiles on the first length that it sees
            lengths = np.array([min(real_length(handle), handle.context or 2**31)])
            layout = in_rows(handle, PrefixTree.of(text(handle, lengths[0]), lengths), np.arange(1))
            handle.trial(lambda: last_hidden(handle, handle.probe, layout.inputs))
        known = _KNOWN[handle.core] = _Known()
    return known


def transform_of(handle: ModelHandle, largest_label: int = 0, *, again: bool = False) -> Transform:
    """The transform that this model had last. It is a guess, until a pass has confirmed it."""
    rows = next((layer.out_features for layer in head_of(handle).modules() if isinstance(layer, nn.Linear)), 0)
    # A pass cannot see a slight change of a scale where a wrapper rounds the logits.
    numbers = [x for each in (handle.core, handle.core.config.get_text_config()) for x in vars(each).values()]
    known, measured_for = _known(handle), [rows, *(x for x in numbers if type(x) is float)]
    if known.transform is None or measured_for != known.measured_for or again:
        known.transform, known.measured_for = measure(handle), measured_for
    elif known.transform.vocab_size <= largest_label < rows:
        known.transform = measure(handle)
    return known.transform


def findings_for(handle: ModelHandle, *, warn: bool = False) -> Findings:
    """A guess too. On a sharded model every rank must ask. With `warn`, a new obstacle is warned of."""
    known = _known(handle)
    if not known.settled:
        known.groups |= shard_groups(handle.core)
        if largest(known.groups, torch.tensor(has_changed(handle), device="cpu")):
            known.findings = handle.trial(lambda: try_sharing(handle))
            known.noisy.clear()
            settings, code = _fingerprint(handle)
            known.fingerprint = copy.deepcopy(settings), code
    found = known.findings
    assert found is not None
    if warn and found.refusal is None and found.obstacle not in (None, known.warned_of):
        known.warned_of = found.obstacle
        warnings.warn(f"{handle.name} runs padded, without shared prompts, because {found.obstacle}.", stacklevel=2)
    return found


def groups_of(handle: ModelHandle) -> Groups:
    return _known(handle).groups


def noisy_states(handle: ModelHandle) -> set[object]:
    return _known(handle).noisy


def has_changed(handle: ModelHandle) -> bool:
    return _known(handle).fingerprint != _fingerprint(handle)


def confirm(handle: ModelHandle, explained: list[Tensor], *, packed: bool, surprised: bool) -> bool:
    """After a call's passes, in one wait: whether they ran on true guesses. If not, the next ones will.

    One rank may change its model alone, as a logger's hooks do, and a sharded model's trials need them all.
    """
    known = _known(handle)
    if surprised:  # a pass met what no trial had
        known.fingerprint = None
    changed = packed and has_changed(handle)
    doubts = torch.full((2,), changed, device=explained[0].device if explained else "cpu")
    if explained:
        doubts[1] = ~torch.stack(explained).all()
    changed, transformed = largest(known.groups if packed else {}, doubts).tolist()
    if packed:
        known.settled = not changed
    if explained and transformed:
        transform_of(handle, again=True)
    return not (changed or transformed)


def doubt(handle: ModelHandle) -> None:
    """Check the model before its next packed pass."""
    _known(handle).settled = False


def check_padding(handle: ModelHandle) -> Findings:
    """The findings on the model as it is now. Raises unless its rows may be padded on the right."""
    doubt(handle)
    if (found := findings_for(handle)).refusal is not None:
        raise ValueError(found.refusal)
    return found


def describe(handle: ModelHandle) -> str:
    obstacle = check_padding(handle).obstacle
    return "prompts are shared" if obstacle is None else f"runs padded and unshared, because {obstacle}"


def _fingerprint(handle: ModelHandle) -> tuple[object, object]:
    """The configurations, and each module's class, code, hooks and switches.

    Hooks on the input embeddings are left out, since every pass checks those for itself.
    """
    embeddings, modules, code, configs = handle.core.get_input_embeddings(), [handle.core], [], {}
    for module in modules:  # which grows; `Module.modules` takes twice as long
        own, cls = vars(module), class_of(module)
        modules += [child for child in own["_modules"].values() if child is not None]
        code.append(cls)
        if (own["_forward_hooks"] or own["_forward_pre_hooks"]) and module is not embeddings:
            code.append({_identity(*x) for x in (*own["_forward_pre_hooks"].items(), *own["_forward_hooks"].items())})
        if "forward" in own:
            code.append(_code(own["forward"]))
        if not cls.__module__.startswith("torch.nn."):
            code += [name for name, x in own.items() if x is True and name[0] != "_" and name not in _IGNORED]
            if isinstance(config := own.get("config"), PreTrainedConfig):
                configs[id(config)] = config
    settings = [
        {name: x for name, x in vars(config).items() if name not in _IGNORED and not isinstance(x, PreTrainedConfig)}
        for config in configs.values()
    ]
    return settings, [*code, handle.learns_prompt]


def _identity(number: int, hook: Any) -> object:
    """Transformers and PEFT add the same hooks again at every step. Any other that is added anew may be a new one."""
    library = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
    return _code(hook) if library in ("transformers", "peft") else number


def _code(function: Any) -> object:
    """What a callable runs, without the model that it may hold."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))
