"""A whole training step, stock and with each of fastpref's savings added in turn.

The contenders take turns in one loop, so they share the model, the optimiser, the checkpointing and the batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from fastpref._tools.bench import measure
from fastpref._tools.bench.results import Row, failure
from fastpref._tools.bench.step_work import Step, batches_for

_MOST_ERROR = 0.05  # in a loss near ln 2, and relative in the gradient's norm: a backbone in bfloat16 stays within it


def compare(
    work: Step, savings: Sequence[str], device: torch.device, rounds: int, announce: Callable[[str], object]
) -> list[Row]:
    examples, loop = batches_for(work), _loop(work, device)
    batches = [loop.collate(each) for each in examples]
    brief = loop.collate([{name: ids[:4] for name, ids in example.items()} for example in examples[0]])
    names = [loop.contenders[0], *(name for name in loop.contenders[1:] if name.removeprefix("fastpref ") in savings)]

    def steps(contender: str, batches: list[Any] = batches) -> torch.Tensor:
        """The last step's loss and gradient norm."""
        loop.use(contender)
        for batch in batches:
            loss = loop.backward(batch)
            norm = torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
            loop.optimizer.step()
            loop.model.zero_grad()
        return torch.stack([loss.double(), norm.double()])

    rows = [Row(work.title, {"job": "step", **asdict(work)}, name, items=work.pairs) for name in names]
    stock = None
    for row in rows:
        announce(row.contender)
        try:
            steps(row.contender, [brief])  # runs the trials, and makes the optimiser's state
            found, peak = measure.with_peak_bytes(partial(steps, row.contender), device)  # which also compiles
            row.memory_mib = (_held(loop) + peak) / 2**20
        except Exception as error:
            row.status, row.note = failure(error)
            loop.model.zero_grad()
            continue
        if row is rows[0]:
            stock = found
        elif stock is not None:
            row.value_error, row.gradient_error = float((found - stock)[0].abs()), float((found / stock - 1)[1].abs())
            if not (row.value_error < _MOST_ERROR and row.gradient_error < _MOST_ERROR):
                row.status, row.note = "wrong", f"loss and gradient norm {found.tolist()}, not {stock.tolist()}"
                row.value_error = row.gradient_error = None

    announce("timing")
    timed = [row for row in rows if row.status == "ok"]
    for turn in range(rounds):
        for row in timed if turn % 2 else reversed(timed):
            row.seconds.append(measure.seconds(partial(steps, row.contender), device) / len(batches))
    return rows


def _loop(work: Step, device: torch.device) -> Any:
    """Imported only now, since the plain loop must run where TRL is missing."""
    if work.loop == "plain":
        from fastpref._tools.bench.step_plain import PlainLoop

        return PlainLoop(work, device)
    from fastpref._tools.bench.step_trl import TrainerLoop

    return TrainerLoop(work, device)


def _held(loop: Any) -> int:
    """Bytes of the weights and the optimiser's state."""
    models = [model for model in (loop.model, loop.reference) if model is not None]
    state = [value for entry in loop.optimizer.state.values() for value in entry.values()]
    return sum(tensor.nbytes for tensor in [*state, *(weight for model in models for weight in model.parameters())])
