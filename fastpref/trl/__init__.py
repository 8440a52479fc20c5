"""fastpref inside TRL's trainers. Importing this patches nothing."""

from fastpref import _moved
from fastpref.trl._patch import patch
from fastpref.trl._rewards import ModelReward, RLPRReward
from fastpref.trl._rlpr_filter import filter_prompts

__all__ = ["ModelReward", "RLPRReward", "filter_prompts", "patch"]
_moved.publish(__name__)
