"""Imports run one way, and private members stay in their file. CONTRIBUTING.md has the map."""

import ast

import pytest

from tests.support.helpers import ROOT

ADAPTERS = ["trl", "verl", "openrlhf", "_llamafactory", "_swift"]
LAYERS = [  # each may import those after it
    ["_tools"],
    ["axolotl"],
    ["_serve"],
    ADAPTERS,
    ["_trainers"],
    ["hf._adapter"],
    ["hf._reward", "hf._rlpr", "hf._data"],
    ["hf._scoring"],
    ["hf._tree"],
    ["hf._model", "hf._identity"],
    ["hf._compat"],
    ["_api"],
    ["_autograd"],
    ["_engine"],
    ["_losses", "reference"],
    ["_common", "_startup"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FOLDERS = [ROOT / "fastpref", ROOT / "kernels"]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("fastpref."): ast.parse(path.read_bytes())
    for folder in FOLDERS
    for path in folder.rglob("*.py")
    if not path.is_relative_to(ROOT / "fastpref" / "kernels")
}
ENTRANCES = ("__init__", "__main__", "_public", "_moved", "hf.__init__", "trl.__init__")


def layer_of(module):
    """None for a public name, which stands above every layer that defines one."""
    return next((name for name in [*DEPTH, "kernels"] if f"{module}.".startswith(f"{name}.")), None)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(user, module):
    used = layer_of(module)
    if user in ("_tools", used):
        return True
    if user in ADAPTERS and module.startswith("hf"):
        return used == "hf._adapter"
    if used is None:
        return user in ADAPTERS
    if "kernels" in (user, used):
        return user == "_engine"
    return DEPTH[user] < DEPTH[used]


@pytest.mark.parametrize("module", sorted(SOURCES.keys() - set(ENTRANCES)))
def test_imports_run_one_way(module):
    assert layer_of(module), "give it a place in LAYERS"
    ours = [name.partition(".")[2] for name in imports(SOURCES[module]) if name.partition(".")[0] == "fastpref"]
    assert [name for name in ours if not may_import(layer_of(module), name)] == []


def test_no_file_uses_another_s_private_members():
    def defined(tree):
        nodes = list(ast.walk(tree))
        stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        on_self = [
            node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        ]
        names = [node.id for node in stored if isinstance(node, ast.Name)]
        names += [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        return {name for name in on_self + names if name.startswith("_") and not name.startswith("__")}

    private, found = {module: defined(tree) for module, tree in SOURCES.items()}, []
    for module, tree in SOURCES.items():
        ours = [name.removeprefix("fastpref.") for name in imports(tree) if name.startswith("fastpref.")]
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        used |= {name.rpartition(".")[2] for name in ours}
        for source in {source for name in ours for source in (name, name.rpartition(".")[0])} & private.keys():
            found += [f"{module} uses {source}'s {name}" for name in used & private[source] - private[module]]
    assert found == []
