"""Configs saved inside PyTorch files, against what transformers writes for the same objects."""

import argparse
import enum
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from streamconv.core.checkpoint import PICKLED_CLASS
from streamconv.errors import SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.options import Options
from tests.support.plain import noted, refusal
from tests.support.sources import hf_model

WEIGHTS = {"w.weight": torch.ones(2, 2)}


def opened(saved, key=None, protocol=2):
    torch.save(saved, "w.pt", pickle_protocol=protocol)
    return open_checkpoint("w.pt", Options(key=key))


def classes(checkpoint):
    return [c.values[PICKLED_CLASS].rpartition(".")[2] for c in checkpoint.configs if PICKLED_CLASS in c.values]


def comparable(values):
    """Without what only the class knows."""
    if not isinstance(values, dict):
        return values
    return {
        k: comparable(v) for k, v in values.items() if k not in (PICKLED_CLASS, "model_type", "transformers_version")
    }


class AttributeDict(dict):
    """As Lightning's is."""


class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"


class Mode(enum.Enum):
    FAST = "fast"


class Task(torch.nn.Module):
    def __init__(self, **models):
        super().__init__()
        for name, model in models.items():
            self.add_module(name, model)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("model_type", ["gemma", "llava", "bert", "t5", "resnet"])
def test_the_values_are_those_of_config_json(model_type, protocol):
    config = transformers.AutoConfig.for_model(model_type, dtype=torch.bfloat16, num_labels=3)
    (found,) = opened({"model": WEIGHTS, "config": config}, protocol=protocol).configs
    assert comparable(found.values) == comparable(json.loads(config.to_json_string(use_diff=False)))
    assert found.values[PICKLED_CLASS] == f"{type(config).__module__}.{type(config).__name__}"


def test_values_that_differ_by_layer_come_back():
    config = transformers.AutoConfig.for_model("gemma4_text")
    (found,) = opened({"model": WEIGHTS, "config": config}).configs
    loaded = type(config).from_dict({key: value for key, value in found.values.items() if key != PICKLED_CLASS})
    assert loaded.to_dict()["per_layer_config"] == config.to_dict()["per_layer_config"] != {}


def test_a_nested_config_has_its_own_class():
    (found,) = opened({"model": WEIGHTS, "config": transformers.LlavaConfig()}).configs
    assert found.values["text_config"][PICKLED_CLASS].endswith(".LlamaConfig")
    assert found.values["vision_config"][PICKLED_CLASS].endswith(".CLIPVisionConfig")


@pytest.mark.parametrize(
    "around",
    [
        lambda config: {"hyper_parameters": config},
        lambda config: {"hyper_parameters": AttributeDict(config=config, lr=0.1)},
        lambda config: {"hparams": argparse.Namespace(model_config=config)},
        lambda config: {"notes": [1, {"deep": (config, config)}]},
        lambda config: {"hyper_parameters": {"model": transformers.AutoModelForCausalLM.from_config(config)}},
    ],
)
def test_a_config_is_found_wherever_it_is(around):
    config = hf_model("gemma", head_dim=8).config
    checkpoint = opened({"state_dict": WEIGHTS, **around(config)})
    assert (classes(checkpoint), list(checkpoint.tensors)) == (["GemmaConfig"], ["w.weight"])
    assert checkpoint.configs[0].values["head_dim"] == 8


def test_a_pickled_module_gives_the_config_of_the_chosen_weights():
    student, teacher = hf_model("gemma", head_dim=8), hf_model("mistral")
    assert classes(opened(student)) == classes(opened(Task(net=student))) == ["GemmaConfig"]
    for saved in ({"student": student, "teacher": teacher}, Task(student=student, teacher=teacher)):
        assert classes(opened(saved, key="teacher")) == ["MistralConfig"]
        assert classes(opened(saved, key="student.model")) == ["GemmaConfig"]
        assert classes(opened(saved, key=".")) == ["GemmaConfig", "MistralConfig"]


def test_a_subclass_of_the_users_own_is_a_config_and_other_settings_are_not():
    fields = vars(transformers.LlamaConfig())
    others = {"generation": transformers.GenerationConfig(), "args": argparse.Namespace(**fields), "params": fields}
    assert classes(opened({"model": WEIGHTS, "own": OwnConfig(width=3), **others})) == ["OwnConfig"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_values_become_plain_and_none_is_cut(protocol):
    deep = 7
    for _ in range(20):
        deep = {"in": [deep]}
    given = {"none": None, "set": {3}, "frozen": frozenset([4]), "tuple": (1, (2,)), "size": torch.Size([2, 3])}
    given |= {"enum": Mode.FAST, "dtype": torch.float16, "path": Path("/data/x"), "keys": {1: "a", 0.5: "b"}}
    given |= {
        "numpy": [np.int64(-5), np.float32(0.5)],
        "deep": deep,
        "long": list(range(30_000)),
        "empty": AttributeDict(),
    }
    expected = given | {"set": [3], "frozen": [4], "tuple": [1, [2]], "size": [2, 3], "enum": "fast"}
    expected |= {"dtype": "float16", "path": "/data/x", "keys": {"1": "a", "0.5": "b"}}
    (found,) = opened({"model": WEIGHTS, "hparams": AttributeDict(config=given)}, protocol=protocol).configs
    assert json.loads(json.dumps(found.values)) == found.values == {"config": expected}


def test_what_has_no_plain_form_is_named():
    config = OwnConfig()
    config.table = torch.ones(2)
    assert noted(opened({"model": WEIGHTS, "config": config}).notes, "config", "_rebuild_tensor")


@pytest.mark.slow
def test_values_that_expand_without_end_are_never_cut_in_silence():
    vast = [1]
    for _ in range(40):
        vast = [vast, vast]
    checkpoint = opened({"model": WEIGHTS, "args": argparse.Namespace(vast=vast)})
    assert checkpoint.configs == []
    assert noted(checkpoint.notes, "config", "args")
    config = OwnConfig()
    config.vast = vast
    with refusal(SourceError, "w.pt", "config", "values"):
        opened({"model": WEIGHTS, "config": config})


def test_omegaconf_gives_its_plain_values(monkeypatch):
    """The nodes have the state that OmegaConf's own have."""
    module = types.ModuleType("omegaconf.nodes")
    module.Node = type("Node", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "omegaconf", module)
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def node(value, parent=None):
        made = module.Node()
        made._parent = parent
        if isinstance(value, dict):
            made._content = {key: node(item, made) for key, item in value.items()}
        elif isinstance(value, list):
            made._content = [node(item, made) for item in value]
        else:
            made._val = value
        return made

    given = {"model": {"dim": 16, "mlp": "${model.dim}", "near": "${.dim}", "list": [1, None], "env": "${oc.env:X}"}}
    (found,) = opened({"state_dict": WEIGHTS, "hyper_parameters": node(given)}).configs
    assert found.values == {"model": given["model"] | {"mlp": 16, "near": 16}}
