import contextlib
import gc
import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support.helpers", "tests.support.trainers")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
# For the workers and the processes that tests start, whose idle threads would spin on a core that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

with contextlib.suppress(ImportError):  # bench/gpu.sh runs the GPU tests with pytest alone
    from hypothesis import HealthCheck, settings

    quick = {"deadline": None, "database": None, "max_examples": 25, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, **quick)
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # it would walk the libraries again and again as they are imported
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    # Trainers call `gc.collect()`, which takes half a second over all the libraries. Leave it only the test's objects.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks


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
        from tests.support.interpreter import hasten

        hasten()
    return request.param
