"""fastpref inside verl. Importing this patches nothing."""

from typing import Literal

from fastpref._api.options import Options
from fastpref._engine.backends import BackendName
from fastpref._startup.sitecustomize import when_imported

__all__ = ["patch"]


def patch(*, pack: bool | Literal["auto"] = "auto", workspace_mib: float = 640, backend: BackendName = "auto") -> None:
    """Serve verl's FSDP engine, and both of its fused functions, in this process.

    With `FASTPREF_VERL=1` in the environment, verl makes this call itself in every worker. It applies to the engines
    that are built afterwards. Megatron's reaches it only under `use_fused_kernels=True`. Patching again replaces the
    options.

    Args:
        pack: on FSDP, feed each prefix that the rows of a micro-batch share only once. `"auto"` does so where that is
            exact, and `True` makes any other batch an error.
        workspace_mib: the most scratch memory for one call, as in `token_logprobs`.
        backend: as in `token_logprobs`.

    Example:
        >>> patch(workspace_mib=256)  # doctest: +SKIP
    """
    from fastpref.verl import _fsdp, _functions  # not before: verl imports this package in every process

    Options(workspace_mib=workspace_mib, backend=backend)
    if not isinstance(pack, bool) and pack != "auto":
        raise TypeError(f"pack must be True, False or 'auto', got {pack!r}.")
    _functions.serve_functions(options := {"workspace_mib": workspace_mib, "backend": backend})
    if not _fsdp.SETTINGS:  # importing these from here would fix verl's platform too early
        when_imported("verl.models.transformers.monkey_patch", _fsdp.serve_models)
        when_imported("verl.workers.engine.fsdp.transformer_impl", _fsdp.serve_engine)
        when_imported("verl.models.mcore.model_forward_fused", _functions.guard_megatron)
    _fsdp.SETTINGS.update(options, pack=pack)
