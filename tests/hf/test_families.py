"""Every causal family of the installed Transformers is right or refused by name, as docs/models.md says."""

import pytest
import transformers
from packaging.version import Version

from tests.support import families, sweep

pytestmark = pytest.mark.slow
BEST = "yes", "shared", "yes"
ALWAYS = dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "gpt2", "mixtral", "lfm2"), BEST)


@pytest.mark.parametrize("family", families.NAMES)
def test_family(family):
    """A wrong value fails inside the sweep. From the table's release on, no family may fare worse than it says."""
    found, (release, table) = sweep.outcomes_of(family), sweep.documented()
    if found == sweep.NOT_BUILT and family not in ALWAYS:
        pytest.skip("cannot be built tiny")
    installed = Version(transformers.__version__)
    if installed == release:
        assert found == table[family]
    elif family in ALWAYS or (installed > release and family in table):
        least = ALWAYS.get(family) or table[family]
        assert all(
            ours in (theirs, best) or theirs == "refused" for ours, theirs, best in zip(found, least, BEST, strict=True)
        )
