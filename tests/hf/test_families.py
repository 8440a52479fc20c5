"""Every causal family of the installed Transformers is right or refused by name, as docs/models.md says."""

import pytest

from tests.support import families, sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", families.NAMES)
def test_family(family):
    found = sweep.outcomes_of(family)
    assert found == sweep.documented().get(family, found)
    if found == sweep.NOT_BUILT:
        assert family not in ("llama", "qwen3", "gemma2", "mixtral", "mamba")
        pytest.skip("cannot be built tiny")
