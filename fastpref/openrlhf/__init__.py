"""fastpref inside OpenRLHF. Importing this patches nothing."""

from fastpref.openrlhf._patch import patch

__all__ = ["patch"]
