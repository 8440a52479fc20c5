"""The entry point in `verl.plugins`, which verl imports in every process. It acts only under FASTPREF_VERL."""

import os

from fastpref._common.checks import check_choice
from fastpref.verl import patch

try:
    check_choice("FASTPREF_VERL", switch := os.environ.get("FASTPREF_VERL") or "0", ("0", "1", "no-pack"))
    if switch != "0":
        patch(pack="auto" if switch == "1" else False)
except Exception as error:  # verl would hide an Exception, and train on without us
    if "FASTPREF_RUN" not in os.environ:
        raise SystemExit(f"fastpref's plug-in for verl did not start: {error}") from error
    from fastpref._trainers.report import say_stock

    say_stock("verl", error)
