"""Where an adapter may be, which files go with the merge, and which layouts it passes through."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import ConfigError, DataError, DestinationError, LayoutError, ReadOptionError, SourceError
from tests.support import sources
from tests.support.adapters import adapt
from tests.support.models import TOKENS, VOCAB, meta_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, load, tensors
from tests.support.plain import command, contents, document, refusal, write
from tests.support.servers import FileServer


def adapted_logits(folder="base", **settings):
    with torch.no_grad():
        return adapt(load(folder), **{"target_modules": "all-linear"} | settings)(TOKENS).logits[0]


@pytest.fixture
def expected():
    sources.hf_folder("llama", "base")
    return adapted_logits()


@pytest.mark.parametrize("layout", ["meta", "megatron"])
def test_from_ranks_to_any_layout(layout, tiny_tiles):
    streamconv.convert(sources.meta(meta_state(), ranks=2), "base")
    expected = adapted_logits(target_modules=["q_proj", "k_proj", "up_proj", "embed_tokens", "lm_head"], rows=VOCAB + 3)
    streamconv.convert("checkpoint", "merged", lora="adapter", to=layout)
    streamconv.convert("merged", "out")
    assert_logits(expected)


@pytest.mark.parametrize("layout", ["llmc", "gpt2-linear"])
def test_from_llmc_through_transposes(layout, tiny_tiles):
    tiny_tiles(8000, 6000)
    streamconv.convert(sources.llmc_gpt2(), "base")
    expected = adapted_logits(target_modules=["c_attn", "c_proj"], use_dora=True, trainable_token_indices=[5, 3, 4])
    planned = command("plan", "model.bin", "--lora", "adapter", "--to", layout, "--json")
    transforms = {part["transform"] for each in json.loads(planned.stdout)["tensors"] for part in each["sources"]}
    assert any(transform.startswith("merge LoRA") for transform in transforms)
    streamconv.convert("model.bin", "merged", lora="adapter", to=layout)
    streamconv.convert("merged", "out")
    assert_logits(expected)


@pytest.mark.parametrize("tied", [True, False])
def test_trained_rows_need_the_tie_that_a_trainers_layout_does_not_record(tied):
    state = meta_state()
    state["output.weight"] = state["tok_embeddings.weight"].clone()
    streamconv.convert(sources.meta(state), "base", set={"tie_word_embeddings": tied})
    expected = adapted_logits(target_modules=["q_proj"], trainable_token_indices=[3, 4])
    with refusal(ConfigError, "--set tie_word_embeddings=true", "false"):
        streamconv.convert("checkpoint", "out", lora="adapter")
    streamconv.convert("checkpoint", "out", lora="adapter", set={"tie_word_embeddings": tied})
    assert_logits(expected)


def test_a_target_with_only_a_tied_head_refuses_an_adapter_that_unties():
    sources.hf_folder("gpt2", "base")
    adapted_logits(target_modules=["lm_head"])
    with refusal(LayoutError, "llmc-gpt2", "head", "tie_word_embeddings"):
        streamconv.convert("base", "out.bin", lora="adapter", to="llmc")
    with refusal(DataError, "lm_head.weight", "transformer.wte.weight"):
        streamconv.convert("base", "out.bin", lora="adapter", to="llmc", set={"tie_word_embeddings": True})


def test_a_quantized_base_is_dequantized_merged_and_rearranged_in_one_pass():
    sources.hf_folder("llama", "base")
    state = load_file("base/model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[name] = (state[name] * 4).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.full((1, 1), 0.25)
    save_file(state, "base/model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write("base/config.json", document("base/config.json") | {"quantization_config": settings})
    streamconv.convert("base", "plain", dtype="float32")
    expected = adapted_logits("plain")
    with refusal(SourceError, "--dtype") as caught:
        streamconv.convert("base", "merged", lora="adapter")
    assert caught.value.arguments == ["--dtype", "bf16"]
    streamconv.convert("base", "merged", lora="adapter", dtype="float32", to="meta")
    streamconv.convert("merged", "out")
    assert_logits(expected)


@pytest.mark.parametrize("name", ["adapter/", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"])
def test_it_may_be_named_by_one_of_its_files(expected, name):
    streamconv.convert("base", "out", lora=Path(name))
    assert_logits(expected)


def test_a_trainers_run_gives_its_newest_step(expected):
    shutil.move("adapter", "run/checkpoint-20")
    adapted_logits()
    shutil.move("adapter", "run/checkpoint-3")
    for step in Path("run").iterdir():
        write(step / "trainer_state.json", {})
        torch.save({"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": []}, step / "optimizer.pt")
    for number, named in enumerate(("run", "run/checkpoint-20")):
        streamconv.convert("base", f"out{number}", lora=named)
        assert_logits(expected, f"out{number}")


def test_over_http(expected):
    with FileServer(Path.cwd()) as server:
        streamconv.convert("base", "out", lora=f"{server.url}/adapter")
    assert_logits(expected)


@pytest.mark.parametrize("inside", ["base", "base/tuned"])
def test_an_adapter_in_its_bases_folder_is_not_carried_over(expected, inside):
    shutil.copytree("adapter", inside, dirs_exist_ok=True)
    streamconv.convert("base", "out", lora=inside)
    assert not [name for name in contents() if "adapter" in name or "tuned" in name]
    assert_logits(expected)


def test_an_adapter_at_the_destination_is_never_lost(expected):
    before = contents("adapter")
    with refusal(DestinationError, "source", "adapter/adapter_model.safetensors"):
        streamconv.convert("base", "adapter", lora="adapter", overwrite=True)
    streamconv.convert("base", "out")
    shutil.move("adapter", "out/adapter")
    streamconv.convert("base", "out", lora="out/adapter", overwrite=True)
    assert contents("out/adapter") == before
    assert_logits(expected)


def test_a_grown_vocabulary_takes_the_adapters_tokenizer():
    sources.hf_folder("llama", "base")
    bare_tokenizer("base/tokenizer.json")
    write("base/added_tokens.json", {})
    adapted_logits(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], rows=VOCAB + 1)
    with refusal(ConfigError, "1 row", "--tokenizer"):
        streamconv.convert("base", "out", lora="adapter")
    assert "tokenizer.json" in streamconv.plan("base", lora="adapter", tokenizer="base").names
    assert "tokenizer.json" not in streamconv.plan("base", lora="adapter", tokenizer="none").names
    tokenizer = bare_tokenizer("adapter/tokenizer.json")
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save("adapter/tokenizer.json")
    write("adapter/tokenizer_config.json", {"eos_token": "<end>", "chat_template": "{{ messages }}"})
    streamconv.convert("base", "out", lora="adapter")
    assert contents("out/tokenizer.json") == contents("adapter/tokenizer.json")
    assert "added_tokens.json" not in contents()
    assert document("out/generation_config.json")["eos_token_id"] == [VOCAB, 2]
    assert tensors()["lm_head.weight"].shape[0] == document("out/config.json")["vocab_size"] == VOCAB + 1


def test_settings_beside_the_adapter_replace_the_bases(expected):
    bare_tokenizer("base/tokenizer.json")
    write("base/preprocessor_config.json", {"size": 1})
    for folder, length in (("base", 1), ("adapter", 2)):
        write(f"{folder}/chat_template.jinja", folder)
        write(f"{folder}/processor_config.json", {"size": length, "image_processor": {}})
        write(f"{folder}/generation_config.json", {"max_length": length})
    streamconv.convert("base", "out", lora="adapter")
    streamconv.verify("base", "out", lora="adapter")
    assert Path("out/chat_template.jinja").read_text() == "adapter"
    assert "preprocessor_config.json" not in contents()
    assert document("out/processor_config.json")["size"] == document("out/generation_config.json")["max_length"] == 2


def test_a_tokenizer_above_a_named_adapter_is_asked_about(expected):
    shutil.move("adapter", "saved/policy")
    bare_tokenizer("saved/tokenizer.json")
    with refusal(ConfigError, "--tokenizer saved"):
        streamconv.plan("base", lora="saved/policy")
    assert "tokenizer.json" in streamconv.plan("base", lora="saved/policy", tokenizer="saved").names
    with refusal(ReadOptionError, "saved/policy", "--lora"):
        streamconv.plan("base", lora="saved")


def test_an_adapter_as_the_source_is_copied_and_the_summary_names_lora(expected):
    result = streamconv.convert("adapter", "copy")
    assert "adapter_model.safetensors" in contents("copy")
    assert "--lora" in result.plan.result[0]
