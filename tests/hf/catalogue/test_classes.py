"""Many of transformers' classes, through `convert` and back into transformers."""

import json
import re
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.errors import MismatchError
from tests.support.classes import CLASSES, logits, reloaded, tiny
from tests.support.plain import raised


@pytest.fixture(scope="module", params=CLASSES)
def model(request):
    torch.manual_seed(0)
    return tiny(request.param)


def assert_computes_the_same(folder, model):
    name = type(model).__name__
    config = json.loads(Path(folder, "config.json").read_text())
    assert config["model_type"] == model.config.model_type
    assert config["architectures"] == [name]
    torch.testing.assert_close(logits(reloaded(name, folder)), logits(model))


def save_as_lightning(state, **rest):
    Path("run").mkdir()
    wrapped = {f"model._orig_mod.{name}": tensor for name, tensor in state.items()}
    torch.save({"epoch": 3, "state_dict": wrapped, **rest}, "run/last.ckpt")


def save_config(model):
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    Path("run/config.json").write_text(json.dumps(config))


def test_a_reshard(model):
    model.save_pretrained("in")
    streamconv.convert("in", "out", max_shard_size=8000)
    assert len(list(Path("out").glob("model-*.safetensors"))) > 1
    assert_computes_the_same("out", model)


def test_a_wrapped_state_dict_beside_its_config(model):
    save_as_lightning(model.state_dict())
    save_config(model)
    streamconv.convert("run/last.ckpt", "out")
    assert_computes_the_same("out", model)


def test_a_wrapped_state_dict_with_its_config_pickled(model):
    fresh = tiny(type(model).__name__)  # saving a model writes its class into its config, which a trainer's lacks
    save_as_lightning(fresh.state_dict(), hyper_parameters={"config": fresh.config, "lr": 3e-4})
    streamconv.convert("run/last.ckpt", "out")
    assert_computes_the_same("out", fresh)


def test_foreign_names_are_refused(model):
    state = model.state_dict()
    last_in_a_layer = [name for name in state if re.search(r"\.\d+\..*weight$", name)][-1]
    module = last_in_a_layer.split(".")[-2]
    save_as_lightning({name.replace(f".{module}.", ".linear_fc."): tensor for name, tensor in state.items()})
    save_config(model)
    with raised(MismatchError, "linear_fc"):
        streamconv.convert("run/last.ckpt", "out")
    assert not Path("out").exists()
