"""Every option of the public interface is visible to mypy, and explained in its docstring."""

import inspect
import re
from typing import Unpack, get_origin

import pytest

import fastpref
from tests.support.helpers import python

MODULES = (fastpref, fastpref.hf, fastpref.trl, fastpref.verl, fastpref.openrlhf)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
FUNCTIONS = {name: each for name, each in PUBLIC.items() if inspect.isfunction(each)}
CLASSES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each) and not issubclass(each, tuple)}
METHODS = {
    f"{name}.{method}": function
    for name, kind in CLASSES.items()
    for method in vars(kind)
    if (method in ("__init__", "__call__") or not method.startswith("_"))
    and callable(function := getattr(kind, method))
}
# TRL passes a reward function every column of a batch. It has no options.
CALLED_BY_TRAINERS = {"fastpref.trl.RLPRReward.__call__", "fastpref.trl.ModelReward.__call__"}
MADE_BY_US = {"fastpref.hf.MicroBatch"}  # users are given these, and never call the class


def arguments(function):
    return inspect.signature(function).parameters.values()


@pytest.mark.slow
def test_mypy_rejects_misspellings_and_accepts_right_calls():
    done = python("-m", "mypy", "--warn-unused-ignores", "tests/support/typed_calls.py", check=False)
    assert done.stdout.startswith("Success"), done.stdout + done.stderr


@pytest.mark.parametrize("name", sorted({*FUNCTIONS, *METHODS} - CALLED_BY_TRAINERS))
def test_no_option_hides_in_untyped_keywords(name):
    found = [each for each in arguments((FUNCTIONS | METHODS)[name]) if each.kind is each.VAR_KEYWORD]
    assert [each.name for each in found if get_origin(each.annotation) is not Unpack] == []


@pytest.mark.parametrize("name", sorted({*FUNCTIONS, *CLASSES} - MADE_BY_US))
def test_the_docstring_names_each_argument_and_has_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    prose = text.partition(">>>")[0]
    assert [each.name for each in arguments(PUBLIC[name]) if not re.search(rf"\b{each.name}\b", prose)] == []
    assert ">>>" in text
