"""Every file in the folder of every input is used, copied, left out for a reason, or refused."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.core.file_names import Role, role_of
from streamconv.errors import ReadOptionError, UsageError
from streamconv.model.unread_weights import UnreadWeightsError
from streamconv.outputs.folder_entries import LeftOutReason
from tests.support import sources
from tests.support.adapters import adapt
from tests.support.models import TOKENS, meta_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, load, logits, tensors
from tests.support.plain import command, contents, document, mentions, noted, refusal, write
from tests.support.quantizers import fp8, named
from tests.support.servers import FileServer

TARGETS = [("out", "hf"), ("out", "meta"), ("out.safetensors", "hf"), ("out.pt", "litgpt")]
HEAD = {"value_head.weight": torch.ones(1, 8)}


def reasons(plan):
    return {path: file.reason for path, file in plan.input_files.items() if file.status == "left out"}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("unet/config.json", Role.CONFIG),
        ("tokenizer.json", Role.VOCABULARY),
        ("additional_chat_templates/tools.jinja", Role.CHAT_TEMPLATE),
        ("adapter_model.pt", Role.ADAPTER),
        ("checkpoint-5/", Role.TRAINING),
        ("optim_rank3.pt", Role.BOOKKEEPING),
        ("optimized.pt", Role.WEIGHTS),
        ("tf_model.h5", Role.WEIGHTS),
        ("tools.jinja", Role.OTHER),
    ],
)
def test_roles(name, role):
    assert role_of(name) is role


@pytest.mark.parametrize(("destination", "to"), TARGETS)
def test_every_file_of_every_input_has_a_status(destination, to):
    adapt(load(sources.hf_folder("llama", "base")), target_modules=["q_proj"])
    shutil.copytree("base", "settings")
    bare_tokenizer(write("words/tokenizer.json", ""))
    for folder in ("base", "adapter", "settings", "words"):
        write(f"{folder}/notes.txt", "")
        write(f"{folder}/optimizer.pt", "")
    options = {"lora": "adapter", "config": "settings/config.json", "tokenizer": "words", "to": to}
    plan = streamconv.plan("base", destination, **options)
    assert plan.input_files.keys() == {str(path) for path in Path().glob("*/*")}
    assert all(reasons(plan).values())
    assert plan.input_files["adapter/adapter_model.safetensors"].status == "used"
    assert reasons(plan)["base/optimizer.pt"] == reasons(plan)["adapter/optimizer.pt"] == LeftOutReason.TRAINING.value
    is_copied = plan.input_files["base/notes.txt"].status == "copied"
    assert is_copied == ("notes.txt" in plan.names) == ((destination, to) == ("out", "hf"))


def test_the_command_shows_the_statuses():
    write(sources.hf_folder("llama") / "launch.sh", "export HF_TOKEN=hf_" + "SECRET0a" * 4)
    files = json.loads(command("plan", "hf", "--json").stdout)["input_files"]
    assert files["hf/launch.sh"]["status"] == "left out"
    assert mentions(files["hf/launch.sh"]["reason"], "credential")
    assert "hf/config.json: used" in command("plan", "hf", "-v").stdout


@pytest.mark.parametrize(("destination", "to"), TARGETS[1:])
def test_weights_that_would_be_lost_are_refused_by_name(destination, to):
    torch.save(HEAD, sources.hf_folder("llama") / "value_head.pt")
    torch.save({"losses": torch.ones(9)}, "hf/losses.pt")
    torch.save(tensors("hf"), "hf/best.pt")
    assert streamconv.plan("hf").input_files["hf/value_head.pt"].status == "copied"
    with refusal(UnreadWeightsError, "value_head.pt", "--ignore-file value_head.pt") as caught:
        streamconv.convert("hf", destination, to=to)
    assert caught.value.details == ["value_head.pt"]
    left = reasons(streamconv.convert("hf", destination, to=to, ignore_file="value_*").plan)
    assert left["hf/value_head.pt"] == LeftOutReason.IGNORED.value
    assert left["hf/best.pt"] == LeftOutReason.OTHER_MODELS.value


def test_a_file_that_is_named_is_not_judged_by_its_neighbours():
    sources.llmc_gpt2()
    torch.save(HEAD, "value_head.pt")
    plan = streamconv.plan("model.bin", tokenizer="none")
    assert "value_head.pt" in reasons(plan)
    assert not any("value_head" in note for note in plan.notes)


def test_a_pattern_that_leaves_nothing_out_is_refused():
    sources.hf_folder("llama")
    with refusal(UsageError, "--ignore-file", "config.json"):
        streamconv.convert("hf", "out", ignore_file="config.json")


@pytest.mark.parametrize("source", ["checkpoint", "checkpoint/consolidated.00.pth"])
def test_metas_scales_are_refused(source):
    sources.meta(meta_state(), ranks=2)
    torch.save({"layers.0.feed_forward.w1_0": torch.ones(3)}, "checkpoint/fp8_scales_0.pt")
    with refusal(UnreadWeightsError, "quantized", "fp8_scales_0.pt"):
        streamconv.convert(source, "out")


@pytest.mark.parametrize(("destination", "to"), TARGETS[1:])
def test_an_adapter_with_its_base_is_merged_or_left_out_only_on_request(destination, to):
    with torch.no_grad():
        expected = adapt(load(sources.hf_folder("llama")), "hf", target_modules="all-linear")(TOKENS).logits[0]
    with refusal(UnreadWeightsError, "adapter_config.json", "--lora hf", "--ignore-file"):
        streamconv.convert("hf", destination, to=to)
    for source, options in (("hf", {"ignore_file": "adapter_*"}), ("hf/model.safetensors", {})):
        notes = streamconv.plan(source, destination, to=to, **options).notes
        assert noted(notes, "files", "adapter_model.safetensors")
    streamconv.convert("hf", destination, to=to, lora="hf")
    streamconv.convert(destination, "back")
    assert_logits(expected, "back")


def test_no_command_takes_the_base_for_the_adapted_model():
    model = load(sources.hf_folder("llama"))
    adapt(model, "hf", target_modules=["q_proj"])
    with refusal(UnreadWeightsError, "adapter_config.json"):
        streamconv.load_into(model, "hf")
    with refusal(UnreadWeightsError, "adapter_config.json"):
        streamconv.sample("hf")
    streamconv.convert("hf", "out", ignore_file="adapter_model.safetensors")
    assert not any(name.startswith("adapter") for name in contents())


def test_the_adapter_of_a_torchtune_epoch_is_not_applied_twice():
    adapted = adapt(load(sources.hf_folder("llama", "base")), target_modules=["q_proj"])
    streamconv.convert("base", "run/epoch_0", lora="adapter")
    shutil.copy("adapter/adapter_model.safetensors", "run/epoch_0")
    torch.save(load_file("adapter/adapter_model.safetensors"), "run/epoch_0/adapter_model.pt")
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "peft_type": "LORA"}
    write("run/epoch_0/adapter_config.json", settings)
    streamconv.convert("run", "out")
    assert not any(name.startswith("adapter") for name in contents())
    assert_logits(adapted(TOKENS).logits[0].detach())
    assert streamconv.diff("run", "out").same
    assert streamconv.plan("run", to="meta").to_layout == "meta"
    with refusal(ReadOptionError, "torchtune", "merged", "--lora"):
        streamconv.convert("run/epoch_0", "twice", lora="./run/epoch_0/")


def test_a_short_adapter_config_alone_does_not_show_that_it_is_merged():
    adapted = adapt(load(sources.hf_folder("llama")), "hf", target_modules=["q_proj"])
    write("hf/adapter_config.json", {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "peft_type": "LORA"})
    with refusal(UnreadWeightsError, "adapter_config.json", "torchtune"):
        streamconv.convert("hf", "out")
    streamconv.convert("hf", "out", lora="hf")
    assert_logits(adapted(TOKENS).logits[0].detach())


def test_a_second_adapter_does_not_silently_replace_the_one_in_the_bases_folder():
    model = load(sources.hf_folder("llama"))
    adapt(model, "hf", target_modules=["q_proj"])
    second = adapt(model, target_modules=["v_proj"])
    with refusal(UnreadWeightsError, "adapter_config.json"):
        streamconv.convert("hf", "out", lora="adapter")
    streamconv.convert("hf", "out", lora="adapter", ignore_file="adapter_*")
    assert_logits(second(TOKENS).logits[0].detach())


def test_a_large_part_in_a_subfolder_is_no_other_model():
    sources.hf_folder("llama")
    write("hf/projector/config.json", {"in_features": 48})
    save_file({"linear.weight": torch.ones(500, 500)}, "hf/projector/model.safetensors")
    assert "projector/model.safetensors" in streamconv.plan("hf").names


def test_a_link_to_a_folder_above_the_source_is_left_out():
    sources.hf_folder("llama", "models/hf")
    write("models/diary.txt", "")
    os.symlink("..", "models/hf/up")
    streamconv.convert("models/hf", "out")
    assert not any("/" in name for name in contents())


@pytest.mark.parametrize("to", ["hf", "meta", "out.pt"])
def test_another_model_in_a_subfolder_is_left_out(to):
    write(sources.hf_folder("llama") / "assets/logo.png", "")
    if to == "out.pt":
        streamconv.convert("hf/model.safetensors", "hf/exports/1/out.pt")
    else:
        streamconv.convert("hf/model.safetensors", "hf/exports/1", to=to)
    plan = streamconv.convert("hf", "out", dtype="bf16").plan
    assert reasons(plan) == {"hf/exports/1": LeftOutReason.OTHER_MODELS.value}
    assert {name for name in contents() if "/" in name} == {"assets/logo.png"}


def test_a_model_with_its_own_code_keeps_the_parts_in_its_subfolders():
    sources.hf_folder("llama")
    write("hf/config.json", document("hf/config.json") | {"auto_map": {"AutoModel": "own.Own"}})
    shutil.copytree("hf", "best")
    os.rename("best", "hf/best")
    write("hf/codec/config.json", {"model_type": "codec"})
    save_file({"codec.weight": torch.ones(500, 500)}, "hf/codec/model.safetensors")
    streamconv.convert("hf", "out")
    assert {name for name in contents() if "/" in name} == {"codec/config.json", "codec/model.safetensors"}


@pytest.mark.parametrize("name", ["mtp.safetensors", "extra/draft.safetensors"])
def test_quantized_weights_that_no_index_lists_are_refused(name):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    state = tensors(sources.hf_folder("llama", intermediate_size=64))
    weight = fp8((64, 48), (16, 16), settings, leaf="weight_scale_inv")
    save_file(state | named("model.layers.0.mlp.up_proj", weight), "hf/model.safetensors")
    write("hf/config.json", document("hf/config.json") | {"quantization_config": settings})
    save_file(named("mtp.up_proj", weight), write(f"hf/{name}", ""))
    assert name in streamconv.plan("hf").names
    with refusal(UnreadWeightsError, name, "quantized", "--ignore-file"):
        streamconv.convert("hf", "out", dtype="bf16")
    streamconv.convert("hf", "out", dtype="fp32", ignore_file=name)
    assert name not in contents()
    assert logits().isfinite().all()


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_the_folder_of_a_given_config_brings_what_the_source_lacks(architecture):
    model = sources.hf_model(architecture)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 7], repetition_penalty=1.2)
    model.save_pretrained("base")
    write("base/preprocessor_config.json", {"size": 1, "auto_map": {"AutoImageProcessor": "images.Images"}})
    write("base/images.py", "from .resizing import resize")
    write("base/resizing.py", "")
    write("base/hf_quant_config.json", {})
    torch.save(model.state_dict(), write("run/model.pt", ""))
    streamconv.convert("run/model.pt", "out", config="base/config.json")
    assert load().generation_config.eos_token_id == [2, 7]
    assert {"preprocessor_config.json", "images.py", "resizing.py"} <= contents().keys()
    assert "hf_quant_config.json" not in contents()

    write("run/generation_config.json", {"eos_token_id": 3})
    write("run/processor_config.json", {})
    streamconv.convert("run/model.pt", "own", config="base/config.json")
    assert load("own").generation_config.eos_token_id == 3
    assert "preprocessor_config.json" not in contents("own")

    shutil.copy("base/config.json", "base/mine.json")
    assert "images.py" not in streamconv.plan("run/model.pt", config="base/mine.json").names


def test_a_folder_that_cannot_be_listed_is_asked_for_an_adapter():
    adapt(load(sources.hf_folder("llama")), "hf", target_modules=["q_proj"])
    with FileServer("hf") as server, refusal(UnreadWeightsError, "adapter_config.json"):
        streamconv.convert(f"{server.url}/", "out", to="meta")


def test_the_files_of_averaged_sources_have_a_status_and_no_note():
    for folder in ("first", "run/checkpoint-1", "run/checkpoint-2"):
        sources.hf_folder("llama", folder)
        write(f"{folder}/trainer_state.json", {})
    write("run/notes.txt", "")
    plan = streamconv.plan("first", "out", average=["run"])
    assert plan.notes == streamconv.plan("first", "out").notes
    statuses = {Path(path).as_posix(): file.status for path, file in plan.input_files.items()}
    assert statuses["run/checkpoint-2/model.safetensors"] == statuses["run/checkpoint-2/config.json"] == "used"
    for path in ("run/checkpoint-2/generation_config.json", "run/checkpoint-1", "run/notes.txt"):
        assert statuses[path] == "left out"

    plan = streamconv.plan("run", "out", average_last=2)
    assert {str(path) for path in Path("run").rglob("*")} == plan.input_files.keys()
