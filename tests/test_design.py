"""The rules of docs/design.md that a program can check."""

import ast
import graphlib
import inspect
import re

import pytest
from helpers import ROOT

import common

FLOORS = {"": 0, "data": 1, "evaluation": 2, "model": 2, "decoding": 2, "tuning": 2, "run": 3}
MIGRATION = ROOT / "_common/migrate.py"  # It knows of every floor's files, and each floor calls it.
MODULES = sorted(path for path in (ROOT / "_common").rglob("*.py") if path.name != "__init__.py")
SCRIPTS = [path for path in [*ROOT.glob("*.py"), *ROOT.glob("examples/forks/*.py")] if path.name != "common.py"]

_NAMES = " ".join(re.findall(r"^\| (`.*?) \|", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE))
ENTRIES = re.findall(r"`(?:with )?(\w*\.)?(\w+)(?:\((.*?)\))?(?: as run)?`", _NAMES)  # owner, name and parameters
DOCUMENTED = {name for owner, name, _ in ENTRIES if not owner}


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, kinds)]


def packages(path):
    """What a file imports by absolute name."""
    names = [alias.name for node in nodes(path, ast.Import) for alias in node.names]
    names += [node.module for node in nodes(path, ast.ImportFrom) if not node.level]
    return {name.partition(".")[0] for name in names}


def neighbours(path):
    """The modules of _common that one of them imports."""
    found = set()
    for node in nodes(path, ast.ImportFrom):
        if node.level:
            target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            names = [target / alias.name for alias in node.names] if target.is_dir() else [target]
            found |= {name.with_suffix(".py") for name in names}
    return found


def floor(path):
    return "".join(path.relative_to(ROOT / "_common").parts[:-1])


def test_imports_point_down_and_never_in_a_circle():
    graph = {path: neighbours(path) for path in MODULES}
    assert any(graph.values())
    for path, imported in graph.items():
        assert not packages(path) & {"common", "_common", "plainkd", *(script.stem for script in SCRIPTS)}, path
        for other in imported - {MIGRATION} if path != MIGRATION else ():
            assert FLOORS[floor(other)] <= FLOORS[floor(path)], (path, other)
            assert floor(path) != "run" or floor(other) not in ("model", "decoding", "tuning"), (path, other)
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_uses_only_public_names_and_no_other_script(script):
    assert not packages(script) & {"_common", "accelerate", "peft", "trl", *(other.stem for other in SCRIPTS)}
    for node in nodes(script, ast.Attribute):
        owner = getattr(node.value, "id", None)
        assert owner != "common" or node.attr in DOCUMENTED, node.attr
        assert owner == "self" or not re.match("_[a-z]", node.attr), node.attr


def test_the_source_does_not_grow():
    files = [*ROOT.glob("*.py"), *ROOT.glob("_common/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert sum(path.read_text("utf-8").count("\n") for path in files) <= 19_650


@pytest.mark.parametrize("script", [path for path in SCRIPTS if path.parent == ROOT], ids=lambda path: path.stem)
def test_a_script_has_its_step_first_and_wraps_its_own_model(script):
    names = [node.name for node in ast.parse(script.read_text("utf-8")).body if isinstance(node, ast.FunctionDef)]
    assert names.index("train_step") < names.index("main") < names.index("adamw")
    assert {"DistributedDataParallel", "fully_shard"} <= {
        getattr(call.func, "id", "") for call in nodes(script, ast.Call)
    }


def test_the_design_page_has_every_module():
    design = (ROOT / "docs/design.md").read_text("utf-8")
    assert [path.stem for path in MODULES if f"`{path.stem}`" not in design] == []


def test_the_reference_has_real_names_and_their_parameters():
    owners = {"": common, ".": common.Model, "model.": common.Model, "run.": common.Run, "batch.": common.Batch}
    for owner, name, parameters in ENTRIES:
        if not parameters and owner == ".":  # an attribute of the instance
            continue
        found = getattr(owners[owner], "Model" if name == "model" else name)
        if parameters and name != "Mistake":
            real = inspect.signature(found.__call__ if name == "model" else found).parameters
            shown = [word.partition("=")[0].strip() for word in parameters.split(",") if word.strip() != "*"]
            assert len(shown) <= len(real), name
            assert {word.partition("=")[0].strip() for word in parameters.split(",") if "=" in word} <= set(real), name
