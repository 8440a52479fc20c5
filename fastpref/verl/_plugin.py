"""The entry point in `verl.plugins`, which verl imports in every process. It acts only under FASTPREF_VERL=1."""

import os

from fastpref._common.checks import check_choice
from fastpref.verl._patch import patch

try:
    switch = os.environ.get("FASTPREF_VERL") or "0"
    check_choice("FASTPREF_VERL", switch, ("0", "1"))
    if switch == "1":
        patch()
except Exception as error:  # verl would hide an Exception, and train on without us
    raise SystemExit(f"fastpref's plug-in for verl did not start: {error}") from error
