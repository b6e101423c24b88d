"""Every verb reads a source's configs once, detects its layout once and resolves it once.

`load_into` needs torch, so its count is in verbs/test_load_into.py.
"""

import pytest

import streamconv
from streamconv.errors import MismatchError
from tests.support.numpy_models import arrays, bare_tokenizer, edit_model, random_adapter, random_llama, random_llmc
from tests.support.plain import document, mentions, refusal, write
from tests.support.stages import count_stages, each_stage

TOKENIZER = {"tokenizer": "words/tokenizer.json"}
VERBS = {
    "plan": lambda source, options: streamconv.plan(source, **options),
    "convert": lambda source, options: streamconv.convert(source, "out", **options),
    "convert to a file": lambda source, options: streamconv.convert(source, "out.pt", dtype="bf16", **options),
    "inspect": lambda source, options: streamconv.inspect(source, **options),
    "sample": lambda source, options: streamconv.sample(source, "a", tokens=1, **TOKENIZER, **options),
}


def with_an_adapter():
    random_adapter(["model.layers.0.self_attn.q_proj"])
    return random_llama(), {"lora": "adapter"}


SOURCES = {
    "folder": lambda: (random_llama(), {}),
    "through a layout": lambda: (random_llmc(), {}),
    "with --set": lambda: (random_llama(), {"set": {"rms_norm_eps": 1e-5}}),
    "with an adapter": with_an_adapter,
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("verb", VERBS)
def test_each_stage_runs_once(verb, kind):
    bare_tokenizer(TOKENIZER["tokenizer"])
    source, options = SOURCES[kind]()
    assert count_stages(lambda: VERBS[verb](source, options)) == each_stage(1)


@pytest.mark.parametrize("kind", SOURCES)
def test_verify_runs_each_stage_once_and_diff_once_for_each_source(kind):
    source, options = SOURCES[kind]()
    streamconv.convert(source, "out", **options)
    assert count_stages(lambda: streamconv.verify(source, "out", **options)) == each_stage(1)
    assert count_stages(lambda: streamconv.diff(source, "out", **options)) == each_stage(2)


def test_inspect_shows_the_layout_and_the_config_of_a_refused_model():
    weights, lost = arrays(random_llama()), "model.layers.1.mlp.up_proj.weight"
    edit_model("hf", {name: array for name, array in weights.items() if name != lost})
    with refusal(MismatchError, "missing", lost) as caught:
        streamconv.plan("hf")
    found = streamconv.inspect("hf")
    assert found.kind is None
    assert mentions(found.obstacle, caught.value.cause, *caught.value.details)
    assert (found.layout, found.architecture, found.config["hidden_size"].value) == ("hf-llama", "llama", 48)
    assert count_stages(lambda: streamconv.inspect("hf")) == each_stage(1)


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"drop": "vae/*"}])
def test_inspect_shows_the_layout_of_a_source_that_cannot_be_prepared(options):
    random_llama()
    write("hf/config.json", document("hf/config.json") | {"quantization_config": {"quant_method": "novel"}})
    found = streamconv.inspect("hf", **options)
    assert (found.kind, found.architecture, found.layout) == (None, "llama", "hf-llama")
    assert found.obstacle
