"""--ray, on a real cluster."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.publishing.cluster import ShardTask, _write_shard
from streamconv.publishing.journal import Journal
from tests.support import ray_cluster
from tests.support.adapters import write_adapter
from tests.support.gguf_files import saved_model
from tests.support.plain import command, contents, flip, mentions
from tests.support.publishing import UNET, interrupt, journal_folder, pipeline, run, staged

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, ray_cluster.__file__], env=os.environ | ray_cluster.ENVIRONMENT, **pipes
    ) as head:
        head.address = next(line.strip() for line in head.stdout if line.startswith("127.0.0.1:"))
        yield head


def a_worker_in_the_middle_of_a_shard(cluster, driver):
    while driver.poll() is None:
        for process in psutil.Process(cluster.pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(
                    "streamconv-partial" in file.path and file.path.endswith(".safetensors")
                    for file in process.open_files()
                ):
                    return process
        time.sleep(0.005)
    raise AssertionError(f"it ended first: {driver.stderr.read()}")


def has_a_finished_shard(destination):
    journals = [Journal(files.parent) for files in Path().glob(f".{destination}*/*/files")]
    return any(
        journal.record(shard.name).finished for journal in journals for shard in journal.files.glob("*.safetensors")
    )


def test_an_adapter_merges_to_the_bytes_of_a_local_run(cluster):
    save_file({f"layers.{n}.up.weight": torch.randn(300, 400) for n in range(2)}, "w.safetensors")
    shapes = {"lora_A.weight": (8, 400), "lora_B.weight": (300, 8), "lora_magnitude_vector": (300,)}
    factors = {f"layers.{n}.up.{name}": torch.randn(shape) for n in range(2) for name, shape in shapes.items()}
    write_adapter(factors, use_dora=True)
    streamconv.convert("w.safetensors", "expected", lora="adapter", max_shard_size="500kB")
    options = ["--lora", "adapter", "--max-shard-size", "500kB", "--ray", cluster.address]
    ran = command("convert", "w.safetensors", "out", *options, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    assert contents() == contents("expected")


def test_gguf_splits_have_the_bytes_of_a_local_run(cluster):
    saved_model("mixtral", width=256)
    streamconv.convert("hf", "expected/model.gguf", quantize="q4_k_m", max_shard_size="500kB")
    options = ["--quantize", "q4_k_m", "--max-shard-size", "500kB", "--ray", cluster.address]
    ran = command("convert", "hf", "out/model.gguf", *options, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    assert contents() == contents("expected") and len(contents()) > 2


def test_fp8_shards_have_the_bytes_of_a_local_run(cluster):
    saved_model("mixtral", width=256)
    streamconv.convert("hf", "expected", quantize="fp8-block", max_shard_size="500kB")
    options = ["--quantize", "fp8-block", "--max-shard-size", "500kB", "--ray", cluster.address]
    ran = command("convert", "hf", "out", *options, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    assert contents() == contents("expected")


def test_a_distributed_checkpoint_has_the_bytes_of_a_local_run(cluster):
    saved_model("mixtral", width=256)
    streamconv.convert("hf", "expected", to="megatron", format="dcp", max_shard_size="2MB")
    options = ["--to", "megatron", "--format", "dcp", "--max-shard-size", "2MB", "--ray", cluster.address]
    ran = command("convert", "hf", "out", *options, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    assert contents() == contents("expected") and "release/__0_1.distcp" in contents()


def test_a_pytorch_file_has_the_bytes_of_a_local_run(cluster):
    save_file({f"w{n}": torch.randn(30, 40) for n in range(3)}, "w.safetensors")
    streamconv.convert("w.safetensors", "expected.pt")
    ran = command("convert", "w.safetensors", "out.pt", "--ray", cluster.address, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    assert contents("out.pt") == contents("expected.pt")


def test_damage_to_a_storage_that_feeds_several_shards_is_found(cluster):
    flat = torch.randn(3, 1000)
    torch.save({f"w{n}": flat[n] for n in range(3)}, "w.pt")
    arguments = ["convert", "w.pt", "out", "--overwrite", "--max-shard-size", "4kB", "--ray", cluster.address]
    ran = command(*arguments, env=ray_cluster.ENVIRONMENT)
    assert ran.returncode == 0, ran.stderr
    sound = contents()
    flip("w.pt", Path("w.pt").read_bytes().index(flat[1].numpy().tobytes()))
    ran = command(*arguments, env=ray_cluster.ENVIRONMENT)
    assert (ran.returncode, contents()) == (1, sound)
    assert mentions(ran.stderr, "w.pt", "data/0", "CRC")


def test_a_lost_worker_and_a_lost_driver_leave_the_bytes_of_a_local_run(cluster):
    save_file({f"w{n}": torch.randn(2000, 2500) for n in range(12)}, "w.safetensors")
    streamconv.convert("w.safetensors", "expected", dtype="fp16", max_shard_size="20MB")
    arguments = [
        "convert",
        "w.safetensors",
        "out",
        "--dtype",
        "fp16",
        "--max-shard-size",
        "20MB",
        "--ray",
        cluster.address,
        "--json",
    ]

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-m", "streamconv", *arguments], env=os.environ | ray_cluster.ENVIRONMENT, **pipes
        )

    with start() as driver:
        a_worker_in_the_middle_of_a_shard(cluster, driver).kill()
        assert driver.wait(120) == 0, driver.stderr.read()
        result = json.loads(driver.stdout.read())
    assert contents() == contents("expected")
    assert result["peak_rss"] <= result["projected_peak_rss"]

    arguments[2] = "again"
    with start() as driver:
        while not has_a_finished_shard("again") and driver.poll() is None:
            time.sleep(0.005)
        driver.kill()
    assert not os.path.exists("again")
    assert json.loads(command(*arguments, env=ray_cluster.ENVIRONMENT).stdout)["bytes_resumed"] > 0
    assert contents("again") == contents("expected")


WRITE_A_PIPELINE = """
import sys
from tests.support import publishing

print(publishing.run(publishing.pipeline(), ray=sys.argv[1]).bytes_resumed)
"""


def test_workers_write_into_subfolders_and_trust_no_damaged_shard(cluster):
    plan = pipeline()
    run(plan, "expected")
    interrupt(plan, 0.8)
    staged(UNET).write_bytes(bytes(plan.files[0].size))
    env = os.environ | ray_cluster.ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[2])}
    resumed = subprocess.check_output([sys.executable, "-c", WRITE_A_PIPELINE, cluster.address], env=env)
    assert 20_000 < int(resumed.split()[-1]) < plan.files[1].size
    assert contents() == contents("expected")


def test_a_task_that_is_tried_again_checks_what_the_lost_worker_left():
    plan = pipeline()
    run(plan, "expected")
    interrupt(plan, 0.8)
    journal = Journal(journal_folder())
    for file in plan.files:
        staged(file.name).write_bytes(bytes(file.size))
        _write_shard(ShardTask(file, []), plan.budget, journal)
        assert staged(file.name).read_bytes() == Path("expected", file.name).read_bytes()
    assert len({journal.spool_path(name) for name in ("a/model.safetensors", "b/model.safetensors")}) == 2
    assert journal.spool_path(UNET).parent == journal.folder


def test_a_workers_refusal_reaches_the_user(cluster):
    save_file({"big": torch.tensor([1e9])}, "w.safetensors")
    done = command(
        "convert", "w.safetensors", "out", "--dtype", "fp16", "--ray", cluster.address, env=ray_cluster.ENVIRONMENT
    )
    assert (done.returncode, os.listdir()) == (1, ["w.safetensors"])
    assert mentions(done.stderr, "big", "1e+09", "float16")
    assert "Traceback" not in done.stderr


def test_another_version_of_ray_is_an_error_with_advice(cluster):
    save_file({"w": torch.ones(1)}, "w.safetensors")
    script = "import ray; ray.__version__ = '2.0.1'; from streamconv.cli import main; main()"
    arguments = [sys.executable, "-c", script, "convert", "w.safetensors", "out", "--ray", cluster.address]
    done = subprocess.run(arguments, env=os.environ | ray_cluster.ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, os.listdir(), "Traceback" in done.stderr) == (1, ["w.safetensors"], False)
    assert mentions(done.stderr, "Ray: 2.0.1", "cluster", "version")


def test_it_never_starts_a_cluster_of_its_own():
    save_file({"w": torch.ones(1)}, "w.safetensors")
    done = command("convert", "w.safetensors", "out", "--ray", "local", env=ray_cluster.ENVIRONMENT)
    assert (done.returncode, os.listdir()) == (1, ["w.safetensors"])
