"""What the trial found about a model. It is tried again whenever the model has changed."""

import copy
import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from fastpref.hf._compat import PreTrainedConfig
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands, with_head_replaced
from fastpref.hf._packing.layouts import Inputs
from fastpref.hf._packing.ranks import on_any_shard
from fastpref.hf._packing.trial import Findings, States, try_padding, try_sharing

# Trainers toggle the first three at every step, and saving a model writes the others.
_IGNORED = {"training", "gradient_checkpointing", "use_cache", "architectures", "dtype", "transformers_version"}


class _Known(NamedTuple):
    fingerprint: object
    findings: Findings  # with indices into the model's modules, which hold nothing alive


_KNOWN: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()
_TAKES_PADDING: WeakKeyDictionary[nn.Module, object] = WeakKeyDictionary()  # a fingerprint


def head_states(handle: ModelHandle, inputs: Inputs) -> Tensor:
    """What the head is given in a trial run."""
    found = []

    def keep(operands: Operands) -> Tensor:
        found.append(operands.hidden)
        return operands.hidden.new_zeros((1, 1, operands.weight.shape[0]))

    with_head_replaced(handle, lambda: handle.probe(**inputs), keep)
    return found[0]


def findings_for(handle: ModelHandle, states: States = head_states) -> Findings:
    """An obstacle is warned of once."""
    modules, known = list(handle.core.modules()), _KNOWN.get(handle.core)
    if _has_changed(handle, modules, known and known.fingerprint) or known is None:
        found = handle.trial(lambda: try_sharing(handle, states))
        if found.obstacle is not None:
            check_padding(handle, states)
            if known is None or known.findings.obstacle != found.obstacle:
                message = f"{handle.name} runs padded, without shared prompts, because {found.obstacle}."
                warnings.warn(message, stacklevel=2)
        indices = {module: index for index, module in enumerate(modules)}
        known = _KNOWN[handle.core] = _Known(_frozen(_fingerprint(handle, modules)), _translated(found, indices))
    return _translated(known.findings, modules)


def check_padding(handle: ModelHandle, states: States = head_states) -> None:
    """Raises unless the model's rows may be padded on the right."""
    modules = list(handle.core.modules())
    if _has_changed(handle, modules, _TAKES_PADDING.get(handle.core)):
        handle.trial(lambda: try_padding(handle, states))
        _TAKES_PADDING[handle.core] = _frozen(_fingerprint(handle, modules))


def describe(handle: ModelHandle) -> str:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found = findings_for(handle)
    return "prompts are shared" if found.obstacle is None else f"runs padded and unshared, because {found.obstacle}"


def _translated(findings: Findings, table: Any) -> Findings:
    return findings._replace(
        mixers=[table[each] for each in findings.mixers], counters=[table[each] for each in findings.counters]
    )


def _has_changed(handle: ModelHandle, modules: list[nn.Module], fingerprint: object) -> bool:
    """One rank may change its model alone, as a logger's hooks do. A sharded model's trial needs them all."""
    return on_any_shard(handle.core, fingerprint != _fingerprint(handle, modules))


def _fingerprint(handle: ModelHandle, modules: list[nn.Module]) -> tuple[Any, ...]:
    """Each module's class, code, hooks and switches, and the configurations.

    Hooks on the input embeddings are left out, since every pass checks those for itself.
    """
    embeddings, code, configs = handle.core.get_input_embeddings(), [], {}
    for module in modules:
        own = vars(module)
        hooks = () if module is embeddings else (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
        switches = [name for name, x in own.items() if x is True and name[0] != "_" and name not in _IGNORED]
        code.append((type(module), _code(own.get("forward")), {_identity(*hook) for hook in hooks}, switches))
        if isinstance(config := own.get("config"), PreTrainedConfig):
            configs[id(config)] = config
    settings = [
        {name: x for name, x in vars(config).items() if name not in _IGNORED and not isinstance(x, PreTrainedConfig)}
        for config in configs.values()
    ]
    return settings, code, handle.learns_prompt


def _frozen(fingerprint: tuple[Any, ...]) -> tuple[Any, ...]:
    settings, *others = fingerprint
    return copy.deepcopy(settings), *others


def _identity(number: int, hook: Any) -> object:
    """Transformers and PEFT add the same hooks again at every step. Any other that is added anew may be a new one."""
    library = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
    return _code(hook) if library in ("transformers", "peft") else number


def _code(function: Any) -> object:
    """What a callable runs, without the model that it may hold."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))
