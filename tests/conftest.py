import contextlib
import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support.helpers", "tests.support.trainers")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

with contextlib.suppress(ImportError):  # bench/gpu.sh runs the GPU tests with pytest alone
    from hypothesis import HealthCheck, settings

    quick = {"deadline": None, "database": None, "max_examples": 25, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, **quick)
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    on_cpu_kernels = "backend" in request.fixturenames and request.getfixturevalue("backend") == "cpu"
    return "cuda" if torch.cuda.is_available() and not on_cpu_kernels else "cpu"


@pytest.fixture(
    params=[pytest.param("triton", marks=[] if torch.cuda.is_available() else pytest.mark.slow), "torch", "cpu"]
)
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
