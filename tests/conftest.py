import gc
import os
import sys

import pytest

from tests.support.imports import HEAVY, needs_torch

# The tests already fill the cores, and a library's own threads would spin against them. Set before any is imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", RAYON_NUM_THREADS="1")
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the short tests in files that do not import torch")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by scripts/test, and run by .ci/run")
    config.addinivalue_line("markers", "lengthy: needs no torch, but takes seconds, so --quick leaves it out")
    if config.option.quick:
        config.option.markexpr = "not slow and not lengthy"
        if imported := [name for name in HEAVY if sys.modules.get(name)]:
            raise pytest.UsageError(f"--quick runs without {imported[0]}, but a plugin or a conftest has imported it")
        sys.modules.update(dict.fromkeys(HEAVY))  # so that an import fails, as if they were not installed


def pytest_ignore_collect(collection_path, config):
    if config.option.quick and collection_path.match("test_*.py") and needs_torch(collection_path):
        return True
    return None


def pytest_collection_finish():
    """What has been imported stays, so the collector need not walk its million objects again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    """Tests name their files relatively, and leave none behind."""
    monkeypatch.chdir(tmp_path)
    if torch := sys.modules.get("torch"):  # only the tests that need it import it
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """publishing/test_durability.py checks the flushes on a disk of its own. Commands that are run do flush."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def hub():
    """Fetches a real model's folder. Only outside CI may a test skip for want of the hub."""
    from huggingface_hub import snapshot_download

    def fetch(repo_id, also=()):
        try:
            if also:
                snapshot_download(repo_id, allow_patterns=list(also))
            at_the_top = ["*.json", "*.txt", "model.safetensors"]
            return snapshot_download(repo_id, allow_patterns=at_the_top, ignore_patterns="*/*")
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"the hub cannot be reached: {error}")

    return fetch


@pytest.fixture
def offline(monkeypatch):
    """Or a plan with --push-to-hub would ask the real hub, wherever someone is logged in."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def tiny_tiles(monkeypatch):
    """Tiles and windows of a few hundred bytes, so that small models are cut as often as large ones."""
    from msgspec.structs import replace

    from streamconv.planning import budget, planner

    def use(tile=1000, window=400):
        monkeypatch.setattr(
            planner, "make_budget", lambda *a, **k: replace(budget.make_budget(*a, **k), tile=tile, window=window)
        )

    use()
    return use


@pytest.fixture
def small_tiles(monkeypatch):
    """The same for `diff`, which makes its own budget."""
    from msgspec.structs import replace

    from streamconv.planning.budget import make_budget
    from streamconv.verbs import diff

    monkeypatch.setattr(diff, "make_budget", lambda *a, **k: replace(make_budget(*a, **k), tile=1000, window=400))
