import pytest

from tests.helpers import torchrun


@pytest.mark.slow
def test_ddp_and_fsdp2_with_hybrids_and_buckets():
    assert torchrun("tests/packing_ranks.py").stdout.count("passed") == 2
