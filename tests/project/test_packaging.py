"""The library as it is imported and installed."""

import os
import shutil
import subprocess

import pytest

from tests.support.helpers import ROOT, python

FRAMEWORKS = [
    "verl==0.9.1",
    "openrlhf==0.11.2",
    "llamafactory==0.9.5",
    "ms-swift==4.6.0",
    "axolotl==0.21.0",
    "unsloth==2026.10.9",
]
USE = """
import torch, fastpref, fastpref.kernels.scan, importlib.resources
assert fastpref.kernels.scan.__file__.startswith({site!r})
assert (importlib.resources.files("fastpref._tools.bench") / "ultrafeedback_lengths.json").is_file()
inputs = torch.randn(3, 32), torch.randn(50, 32), torch.arange(3)
found = fastpref.token_logprobs(*inputs, backend="triton")
torch.testing.assert_close(found, fastpref.reference.token_logprobs(*inputs))
"""


def files_in(package):
    """With the kernels' C++ sources, which a checkout reaches through a link."""
    walk = os.walk(package, followlinks=True)
    return {os.path.relpath(os.path.join(folder, name), package) for folder, _, names in walk for name in names}


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    script = "import sys, torch; from fastpref import *; print(torch.cuda.is_initialized(), *sys.modules)"
    touched_cuda, *modules = python("-c", script).stdout.split()
    assert touched_cuda == "False"
    assert not {"triton", "transformers", "fastpref.kernels"} & set(modules)


def test_hugging_face_s_kernels_package_is_not_hidden():
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.hub
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    pytest.importorskip("triton")
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in ("fastpref", "kernels"):
        shutil.copytree(ROOT / folder, clone / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, clone)
    if source == "wheel":
        python("-m", "uv", "build", "--out-dir", tmp_path, clone)  # by way of the source distribution
        target = next(tmp_path.glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
        target = f"fastpref @ git+{clone.as_uri()}"
    python("-m", "uv", "pip", "install", "--no-deps", "--target", site, target)
    assert sorted(path.name.split("-")[0] for path in site.glob("[!.]*")) == ["bin", "fastpref", "fastpref"]
    assert files_in(site / "fastpref") == files_in(clone / "fastpref")
    assert "Root-Is-Purelib: true" in next(site.glob("fastpref-*/WHEEL")).read_text(encoding="utf-8")
    python("-c", USE.format(site=str(site)), cwd=tmp_path, PYTHONPATH=str(site), TRITON_INTERPRET="1")


@pytest.mark.hub
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_resolves_beside_a_framework(tmp_path, framework):
    (wanted := tmp_path / "wanted.txt").write_text(framework, encoding="utf-8")
    extras = ["--extra", "trl"] if framework.startswith(("axolotl", "unsloth")) else []
    target = "--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_34"  # Axolotl needs 3.12
    done = python("-m", "uv", "pip", "compile", "pyproject.toml", wanted, *extras, *target, "--no-python-downloads")
    assert framework in done.stdout.split()
