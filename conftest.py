import logging

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _torch_in_examples(doctest_namespace):
    """A docstring's example sees the public names of its package, and `torch`."""
    doctest_namespace["torch"] = torch
    logging.getLogger("DeepSpeed").disabled = True  # which prints when it is first imported
