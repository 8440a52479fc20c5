"""Edit the batch that a `GRPOTrainer` or `RLOOTrainer` has generated: a dictionary with a row for each rollout."""

import random
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import pad

Batch = dict[str, Any]
_TOTAL = "num_items_in_batch"  # the one entry that has no rows


def own_rows(trainer: Any, rows: int) -> slice:
    """This process's part of the rows of all processes."""
    size, rank = rows // trainer.accelerator.num_processes, trainer.accelerator.process_index
    return slice(rank * size, (rank + 1) * size)


def draw_prompts(trainer: Any, rows: int, seed: str) -> list[dict[str, Any]]:
    """This process's part of `rows` examples, in the layout of the trainer's own batches."""
    data, group = trainer.train_dataset, trainer.num_generations
    drawn = random.Random(seed).sample(range(len(data)), rows // group)
    return [data[drawn[row // group]] for row in range(rows)[own_rows(trainer, rows)]]


def replace_rows(trainer: Any, batch: Batch, targets: list[int], donor: Batch, sources: list[int]) -> Batch:
    """`batch`, with the donor's rows `sources` at `targets`. Both count the rows of all processes, in rising order."""
    if "pixel_values" in batch or "pixel_values" in donor:
        raise ValueError("filter_prompts cannot resample prompts with images. Leave max_rounds at 1.")
    keys, size = [key for key in batch if key != _TOTAL], len(batch["advantages"])
    own = own_rows(trainer, size * trainer.accelerator.num_processes)
    given = [row - own.start for row in sources if own.start <= row < own.stop]
    moved = gather_object([{key: donor[key][row].to("cpu", copy=True) for key in keys} for row in given])
    arrivals = {target - own.start: row for target, row in zip(targets, moved, strict=True)}

    def column(key: str) -> Tensor:
        rows = [arrivals[i][key].to(row.device) if i in arrivals else row for i, row in enumerate(batch[key])]
        if rows[0].ndim == 0:
            return torch.stack(rows)
        return pad(rows, -1 if key == "sampling_mask" else 0, "left" if key.startswith("prompt_") else "right")

    return batch | {key: column(key) for key in keys}


def mask_rows(trainer: Any, batch: Batch, keep: Tensor) -> Batch:
    """`batch`, in which the rows that are not kept have no token in the loss. `keep` covers all processes."""
    dropped, batch = ~keep[own_rows(trainer, len(keep))].to(batch["advantages"].device), dict(batch)
    for key in batch.keys() & {"completion_mask", "advantages", "old_logps"}:
        batch[key] = batch[key].masked_fill(dropped.view(-1, *[1] * (batch[key].ndim - 1)), 0)
    if "pixel_values" not in batch:
        # Nor does the prompt reach a router's auxiliary loss. Its last token stays, since a row must not be empty.
        batch["prompt_mask"] = batch["prompt_mask"].clone()
        batch["prompt_mask"][dropped, :-1] = 0
    if _TOTAL in batch:
        tokens = batch["completion_mask"] * batch.get("tool_mask", 1)
        batch[_TOTAL] = trainer.accelerator.gather(tokens.sum()).sum()
    return batch
