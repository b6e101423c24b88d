"""The committed data file, and the look-ups in it."""

import tracemalloc
import zipfile

import pytest
from msgspec import UNSET

from scripts.catalogue.archive import load, save
from scripts.catalogue.pins import pinned_versions
from streamconv.architectures import ARCHITECTURES
from streamconv.hf.catalogue import reader
from streamconv.hf.catalogue.defaults import default_of, omitted


@pytest.fixture(scope="module")
def catalogue():
    return load(reader.DATA)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_it_was_made_from_the_pinned_versions():
    assert reader.index().versions == pinned_versions()


def test_saving_it_again_gives_the_same_members_and_saving_twice_the_same_bytes(catalogue, tmp_path):
    save(catalogue, tmp_path / "a.zip")
    assert members("a.zip") == members(reader.DATA)  # the compressed bytes also depend on the build of zlib
    save(catalogue._replace(classes=dict(reversed(catalogue.classes.items()))), tmp_path / "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_its_members_are_short_lines():
    for name, content in members(reader.DATA).items():
        assert len(content) / content.count(b"\n") < 150, name


def test_the_reader_finds_every_record(catalogue):
    assert len(catalogue.classes) > 1700
    for name, entry in catalogue.classes.items():
        assert reader.entry_of(name) == entry
    for model_type, config in catalogue.configs.items():
        assert reader.config_defaults(model_type) == config


@pytest.mark.parametrize("model_type", ["", "0-before-all", "llama-ours", "zzz-after-all"])
def test_an_unknown_model_type_has_no_defaults(model_type):
    assert omitted({"model_type": model_type}) == {}


def test_a_synonym_has_the_classes_of_another_type():
    assert reader.index().classes["gpt-sw3"] == reader.index().classes["gpt2"]
    assert reader.type_of_class("GPT2LMHeadModel") == "gpt2"


def test_a_look_up_keeps_less_than_a_mebibyte():
    for cached in (reader.index, reader._volume, reader._types_by_class, reader.config_defaults):
        cached.cache_clear()
    tracemalloc.start()
    try:
        entry = reader.entry_of("LlamaForCausalLM")
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert entry.defaults["hidden_size"] == 4096
    assert kept < 1 << 20


def test_no_class_disagrees_with_its_config_about_a_default(catalogue):
    disagreements = [
        (name, key)
        for name, entry in catalogue.classes.items()
        for key, value in entry.defaults.items()
        if reader.config_defaults(reader.type_of_class(name)).values.get(key, value) != value
    ]
    assert disagreements == []


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=list(ARCHITECTURES))
def test_an_architectures_defaults_are_the_catalogues(architecture):
    config = {"model_type": architecture.name, "architectures": [architecture.model_class]}
    ours = {key: field.transformers for key, field in architecture.fields.items() if field.transformers is not UNSET}
    for key in ("rope_theta", "rope_local_base_freq", "partial_rotary_factor"):
        ours.pop(key, None)  # no field of a config in transformers 5: test_defaults.py checks it
    assert ours
    assert ours == {key: default_of(config, key) for key in ours}


def test_a_default_may_follow_another_key():
    t5_base = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 12}
    assert default_of(t5_base, "num_decoder_layers") == 12


def test_a_key_that_is_declared_under_an_alias():
    config = {"model_type": "qwen3_moe"}
    assert default_of(config, "num_local_experts") == default_of(config, "num_experts") == 128
    assert "num_experts" in omitted(config)
    assert "num_experts" not in omitted(config | {"num_experts": 4})


def test_diffusers_float32_modules():
    assert "time_embedder" in reader.diffusers_float32_modules("WanTransformer3DModel")
    assert reader.diffusers_float32_modules("UNet2DModel") == []
