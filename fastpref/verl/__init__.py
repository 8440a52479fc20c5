"""fastpref inside verl. Importing this patches nothing."""

from fastpref.verl._patch import patch

__all__ = ["patch"]
