"""What fastpref does with each causal family. Run as a module, it writes the support table of docs/models.md."""

import re
import sys
import tempfile
import warnings
from collections import defaultdict

import torch
import transformers
from packaging.version import Version

from fastpref import hf
from fastpref._tools.verify.models import check_head, check_packing
from fastpref.hf._adapter import TALLY
from tests.support import families
from tests.support.helpers import ROOT, assert_passed, assert_values

PAGE = ROOT / "docs" / "models.md"
NOT_BUILT = ("not built tiny",) * 3
_TABLE = re.compile(r"(?<=<!-- support table -->\n).*(?=<!-- end of the support table -->)", re.S)


def fused(model):
    assert_passed(check_head(model)[0])
    return "yes"


def packed(model):
    findings, note = check_packing(model)
    assert_passed(findings)
    before = TALLY.fed
    with torch.no_grad():
        hf.group_logprobs(model, [[30, 31, 32, 33]], [[[34], [35], [36]]])
    assert (TALLY.fed - before == 7) == ("unshared" not in note)
    return "buckets" if "unshared" in note else "shared"


@torch.no_grad()
def reward(model):
    """Padded on either side, packed, and reloaded, against one sequence at a time."""
    model, ids = hf.RewardModel(model), torch.arange(30, 48).view(2, 9)
    ids[1, :3] = ids[0, :3]
    torch.nn.init.normal_(model.reward_head.weight, std=0.1)
    expected, mask = torch.cat([model(ids[:1]), model(ids[1:, :5])]), torch.arange(9) < torch.tensor([[9], [5]])
    assert expected[0] != expected[1]
    on_the_left = [torch.stack([x[0], x[1].roll(4)]) for x in (ids, mask.long())]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        reloaded = hf.RewardModel.from_pretrained(folder)
    for found in (model(*on_the_left), model(ids, mask.long(), pack=True), reloaded(ids, mask.long())):
        assert_values(found, expected, 1e-4)
    return "yes"


def outcomes(model):
    """Each check passes, or the model is refused by name. Anything else raises."""
    names = {type(module).__name__ for module in model.modules() if isinstance(module, transformers.PreTrainedModel)}

    def outcome(check):
        try:
            with warnings.catch_warnings(action="ignore"):
                return check(model)
        except ValueError as error:
            if not any(name in str(error) for name in names) or "fastpref" not in _raised_in(error):
                raise
            return "refused"

    return tuple(map(outcome, (fused, packed, reward)))


def _raised_in(error):
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame.f_globals["__name__"]


def outcomes_of(family):
    try:
        with warnings.catch_warnings(action="ignore"):
            model = families.build(family)
    except Exception:  # no code of ours has run yet
        return NOT_BUILT
    return outcomes(model)


def documented():
    """The release of Transformers that the table was made with, and each family's outcomes."""
    table = _TABLE.search(PAGE.read_text(encoding="utf-8"))[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")][2:]
    return Version(table.split()[1]), {name: tuple(row[:3]) for row in rows for name in row[3].split(", ")}


def write_table():
    groups = defaultdict(list)
    for family in families.NAMES:
        groups[outcomes_of(family)].append(family)
        print(family, file=sys.stderr)
    missing = groups.pop(NOT_BUILT, [])
    lines = [
        f"Transformers {transformers.__version__} has {len(families.NAMES)} causal families, named here by their "
        f"`model_type`. These {len(missing)} could not be built tiny, and are untested: {', '.join(missing)}.\n",
        "| Fused head | Packed | Reward model | Families |",
        "| --- | --- | --- | --- |",
    ]
    for found, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        lines.append(f"| {' | '.join(found)} | {', '.join(names)} |")
    page = _TABLE.sub("\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    write_table()
