"""fastpref inside Axolotl, without `fastpref run`. In the YAML file, write `plugins: [fastpref.axolotl.Plugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from fastpref._serve import serve_trainer

__all__ = ["Plugin"]


class Plugin(BasePlugin):
    """Axolotl's trainers for DPO, KTO, GRPO and reward models are TRL's. Any other runs as stock, and says so."""

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        serve_trainer(trainer)
