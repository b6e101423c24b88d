"""The package installs and converts outside the checkout, its imports point one way, and its names are clear."""

import ast
import subprocess
import sys
import sysconfig
import venv
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import streamconv
from tests.support.imports import imported_names
from tests.support.numpy_models import random_llmc
from tests.support.plain import contents

ROOT = Path(__file__).parents[1]
# A folder imports only from those after it. Any may use these files.
SHARED = ("options", "option_table", "errors")
FOLDERS = (
    "__main__ cli __init__ api summaries verbs drafting publishing inference engine planning outputs transforms "
    "compare tokenizers model hf layout architectures formats storage core memory support"
)


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each of the package's modules, by its dotted name. A folder's ends with `__init__`."""
    paths = (ROOT / "streamconv").rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def imports(modules):
    """The package's modules that each one imports, also inside a function or only for type checking."""

    def module_of(name):
        candidates = (name, f"{name}.__init__", name.rpartition(".")[0], f"{name.rpartition('.')[0]}.__init__")
        return next((each for each in candidates if each in modules), None)

    return {name: set(filter(None, map(module_of, imported_names(tree)))) for name, tree in modules.items()}


def test_imports_point_one_way(imports):
    order = FOLDERS.split()
    for module, others in imports.items():
        own = module.split(".")[1]
        below = ["core", "support"] if own in SHARED else order[order.index(own) :]
        for other in others - {"streamconv.transforms.table"}:  # which declares options, and imports no transform
            assert other.split(".")[1] in (*below, *SHARED), f"{module} imports {other}"


def test_no_import_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) == imports.keys()  # its CycleError names the modules


def test_no_class_name_is_used_twice(modules):
    homes = defaultdict(list)
    for module, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_every_public_function_and_class_has_a_docstring(modules):
    lacking = []
    for module, tree in modules.items():
        # Of a function's overloads, the last one is its implementation.
        last = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        lacking += [f"{module}.{name}" for name, node in last.items() if name[0] != "_" and not ast.get_docstring(node)]
    assert lacking == []


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_it_installs_and_converts_elsewhere(origin, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
        (package,) = Path("dist").glob("streamconv-*-py3-none-any.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv.create("env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", packages, package)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run("env/bin/python", "-c", f"import streamconv; assert streamconv.__file__.startswith({str(packages)!r})")
    run("env/bin/python", "-m", "streamconv", "convert", random_llmc(), "out")
    streamconv.convert("model.bin", "expected")
    assert contents() == contents("expected")
    assert (packages / "bin/streamconv").exists()
