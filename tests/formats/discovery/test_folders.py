"""Which file of a folder is the checkpoint."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from streamconv.core.file_names import ADAPTER, DIFFUSION, WeightNames
from streamconv.errors import SourceError
from streamconv.formats.detect import locate, open_checkpoint, open_place
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.subfolders import NoModelError
from streamconv.options import Options
from tests.support.plain import mentions, noted, refusal, write
from tests.support.servers import FileServer


def folder(*names):
    """Every file is safetensors, since its content decides how it is read. An index gets two shards."""
    for name in names:
        if name.endswith(".json"):
            stem = Path(name).name.partition(".")[0]
            homes = {f"w{n}": f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)}
            write(f"in/{name}", {"weight_map": homes})
            for tensor, home in homes.items():
                write(Path("in", name).parent / home, save({tensor: np.ones(2)}))
        else:
            write(f"in/{name}", save({"w": np.ones(2)}))
    return "in"


def opened(source):
    return open_checkpoint(source, Options())


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors pytorch_model.bin model.fp16.safetensors adapter_model.safetensors model.pt",
        "model.safetensors.index.json pytorch_model.bin",
        "pytorch_model.bin model.fp16.safetensors diffusion_pytorch_model.safetensors",
        "pytorch_model.bin.index.fp16.json adapter_model.safetensors",
        "diffusion_pytorch_model.bin diffusion_pytorch_model.fp16.safetensors adapter_model.bin",
        "diffusion_pytorch_model.safetensors.index.json",
        "model.pt adapter_model.safetensors",
        "adapter_model.safetensors adapter_model.bin value_head.safetensors",
    ],
)
def test_the_first_of_these_is_the_folders_model(names):
    assert opened(folder(*names.split())).place.name == names.split()[0]


def test_each_set_of_weights_has_one_file_to_open():
    expected = {
        WeightNames(): "model.safetensors.index.json",
        WeightNames(DIFFUSION): "diffusion_pytorch_model.bin",
        WeightNames(ADAPTER): "adapter_model.safetensors",
    }
    variant = {WeightNames(variant=".fp16"): "model.fp16.safetensors"}
    folder(*expected.values(), *variant.values(), "pytorch_model.bin", "adapter_model.bin", "tf_model.h5", "model.bin")
    assert library_files(locate("in")) == expected | variant
    with FileServer("in") as server:
        assert library_files(locate(f"{server.url}/")) == expected


def test_a_lone_variant_is_found_where_nothing_can_be_listed():
    with FileServer(folder("unet/diffusion_pytorch_model.fp16.safetensors")) as server:
        checkpoint = open_place(locate(f"{server.url}/") / "unet", Options())
    assert checkpoint.place.name == "diffusion_pytorch_model.fp16.safetensors"


def test_a_stale_single_file_is_what_transformers_would_load():
    folder("model.safetensors", "model.safetensors.index.json")
    assert library_files(locate("in")) == {WeightNames(): "model.safetensors"}
    with refusal(SourceError, "model.safetensors", "model.safetensors.index.json"):
        opened("in")


@pytest.mark.parametrize(
    ("names", "terms"),
    [
        ("model.fp16.safetensors model.ema.safetensors", ["model.ema.safetensors", "model.fp16.safetensors"]),
        ("model-00001-of-00002.safetensors adapter_model.safetensors", ["1", "2", "shards", "index"]),
        ("adapter_model-00001-of-00002.safetensors", ["1", "2", "shards", "index"]),
        ("fold10.pt fold9.pt optimizer.pt", ["fold9.pt", "fold10.pt"]),
    ],
)
def test_a_folder_with_no_one_model_is_refused(names, terms):
    folder(*names.split())
    with refusal(SourceError, *terms):
        opened("in")


def test_an_adapter_does_not_win_over_a_base_of_an_unusual_name():
    folder("adapter_model.safetensors")
    write("in/base.safetensors", save({"w": np.ones(100)}))
    with refusal(SourceError, "adapter_model.safetensors", "base.safetensors"):
        opened("in")


BOOKKEEPING = (
    "training_args.bin optimizer.bin optimizer_1.bin scheduler.bin random_states_0.pkl rng_state_3.pth scaler.pt "
    "train_state.pt latest_train_state.pt optim_000100_rank0.pt bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt "
    "common.pt custom_checkpoint_0.pkl extra_state_world_size_2_rank_0.pt optim_world_size_2_rank_0.pt data.pt "
    "dl_state_dict.bin sampler.bin train_dataloader_dprank000.pt distrib_optim.pt recipe_state.pt"
)


def test_bookkeeping_is_never_the_model():
    folder(*BOOKKEEPING.split())
    with refusal(NoModelError, "training state", "common.pt"):
        opened("in")
    assert opened(folder("best.pt")).place.name == "best.pt"


@pytest.mark.parametrize("name", ["data2vec.pt", "optimized.pt", "common_voice.pt", "random_init.pt"])
def test_a_model_may_begin_like_bookkeeping(name):
    assert opened(folder(name)).place.name == name


@pytest.mark.parametrize(
    ("names", "terms"),
    [
        (
            "trial-1000/model.safetensors trial-900/model.safetensors training_args.bin runs/log.txt",
            ["in/trial-900", "in/trial-1000"],
        ),
        ("a/.metadata b/__0_0.distcp b/common.pt latest_train_state.pt", ["in/a"]),
        ("losses.pt best/model.safetensors", ["in/best"]),
        ("best/policy/model.pt best/data.pt", ["in/best/policy"]),
        ("weights/.metadata optimizer_0/.metadata", ["in/weights"]),
    ],
)
def test_models_in_subfolders_are_listed(names, terms):
    folder(*names.split())
    with refusal(NoModelError, *terms):
        opened("in")


def test_a_file_in_no_format_is_described_unless_the_models_are_in_subfolders():
    write("in/train.bin", b"version https://git-lfs")
    with refusal(SourceError, "Git LFS"):
        opened("in")
    folder("best/model.pt")
    with refusal(NoModelError, "in/best"):
        opened("in")


def test_one_shard_of_several_is_no_whole_model():
    folder("model.safetensors.index.json", "a.safetensors", "b.safetensors", "c.safetensors")
    write("in/other.index.json", {"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}})
    for name in ("model-00001-of-00002.safetensors", "a.safetensors"):
        shard = opened(f"in/{name}")
        assert mentions(shard.incomplete, name, 2)
        assert noted(shard.notes, "source", name, 2)
    assert [opened(whole).incomplete for whole in ("in", "in/c.safetensors")] == [None, None]
