"""The package installs and converts outside the checkout, and its imports point one way."""

import ast
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import streamconv
from tests.support.plain import contents
from tests.support.sources import llmc_gpt2

ROOT = Path(__file__).parents[1]
# A folder imports only from those after it. Any may use errors.py and options.py.
FOLDERS = (
    "__main__ __init__ cli api verbs publishing diffing compare inference engine planning outputs transforms "
    "tokenizers model hf mapping layout architectures formats storage core memory support"
)


def test_imports_point_one_way():
    order = FOLDERS.split()
    for path in (ROOT / "streamconv").rglob("*.py"):
        own = path.relative_to(ROOT / "streamconv").parts[0].removesuffix(".py")
        below = ["core", "support"] if own in ("errors", "options") else order[order.index(own) :]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("streamconv"):
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert other in (*below, "errors", "options"), f"{path} imports {other}"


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
    run("env/bin/python", "-m", "streamconv", "convert", llmc_gpt2(), "out")
    streamconv.convert("model.bin", "expected")
    assert contents() == contents("expected")
    assert (packages / "bin/streamconv").exists()
