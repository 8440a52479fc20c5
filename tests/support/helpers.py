import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from fastpref._tools.verify.accuracy import GRADIENT_TOLERANCE, VALUE_TOLERANCE, compare_gradients, compare_values

ROOT = Path(__file__).parents[2]


def golden(name):
    return json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_bytes())


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_passed(findings):
    assert findings
    assert [finding for finding in findings if finding.severity > 1] == []


def assert_values(actual, expected, tolerance=VALUE_TOLERANCE):
    assert_passed([compare_values("values", actual, torch.as_tensor(expected).to(actual.device), tolerance)])


def assert_gradient(actual, expected, tolerance=None):
    assert actual is not None
    assert_passed([compare_gradients("gradient", actual, expected, tolerance or GRADIENT_TOLERANCE[actual.dtype])])


def problem(*shape, depth=32, vocabulary=300, dtype=torch.float32, device="cpu", ignored=0.0):
    """Hidden states and a weight that want gradients, and labels."""
    hidden = torch.randn(*shape, depth).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocabulary, depth) * 3 / depth**0.5).to(device, dtype).requires_grad_()
    labels = torch.randint(vocabulary, shape).masked_fill(torch.rand(shape) < ignored, -100)
    return hidden, weight, labels.to(device)


def assert_matches(fused, plain, *leaves):
    """`fused(*leaves)` against `plain` of their float64 copies: the values, and each gradient under uneven weights."""
    copies = [leaf.detach().double().requires_grad_(leaf.requires_grad) for leaf in leaves]
    actual, expected = fused(*leaves), plain(*copies)
    assert_values(actual, expected)
    upstream = torch.randn_like(actual)
    grads = torch.autograd.grad(actual, [leaf for leaf in leaves if leaf.requires_grad], upstream)
    true_grads = torch.autograd.grad(expected, [copy for copy in copies if copy.requires_grad], upstream.double())
    for grad, true_grad in zip(grads, true_grads, strict=True):
        assert_gradient(grad, true_grad)


def python(*arguments, check=True, cwd=ROOT, **environment):
    """Run Python in a new process, outside Triton's interpreter unless `environment` says otherwise."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, env = [sys.executable, *map(str, arguments)], inherited | {"PYTHONPATH": path} | environment
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, timeout=600)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def torchrun(*arguments, **environment):
    """Run a script in two processes, on the CPU."""
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    return python(*launch, *arguments, CUDA_VISIBLE_DEVICES="", **environment)
