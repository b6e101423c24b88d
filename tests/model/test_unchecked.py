"""--unchecked, and when a model with code of its own is checked."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError, MismatchError
from tests.support.adapters import adapt
from tests.support.classes import logits, reloaded, tiny
from tests.support.models import TOKENS, fused_state
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import command, contents, document, noted, refusal, write
from tests.support.sources import fused, hf_folder, hf_model

SCALE = "model.layers.0.mlp.scale"


def is_unchecked(plan):
    return "unchecked" in plan.result[0]


def edit(folder, config=None, more=None, without=" "):
    write(f"{folder}/config.json", document(f"{folder}/config.json") | (config or {}))
    state = {name: tensor for name, tensor in tensors(folder).items() if without not in name} | (more or {})
    save_file({name: tensor.clone() for name, tensor in state.items()}, f"{folder}/model.safetensors")
    return folder


def with_a_scale(architecture):
    return edit(hf_folder(architecture), more={SCALE: torch.rand(48)})


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
@pytest.mark.parametrize(
    "spoiled",
    [
        {"more": {SCALE: torch.ones(48)}},
        {"without": "layers.1.mlp.up_proj"},
        {"config": {"intermediate_size": 7}},
        {"config": {"num_hidden_layers": 5}},
        {"config": {"model_type": "olmo"}},
    ],
    ids=["extra", "missing", "shape", "layers", "model type"],
)
def test_a_refused_folder_is_written_with_its_files(architecture, spoiled):
    write(edit(hf_folder(architecture), **spoiled) / "notes.txt", "mine")
    with refusal(MismatchError, "--unchecked") as caught:
        streamconv.convert("hf", "out")
    assert "--from none" not in str(caught.value)
    plan = streamconv.convert("hf", "out", unchecked=True).plan
    assert is_unchecked(plan)
    assert all(noted(plan.notes, "class", "--unchecked", fault) for fault in caught.value.details[:3])
    assert not plan.report.problems()
    assert_same_bits(tensors(), tensors("hf"))
    assert document("out/config.json").items() >= document("hf/config.json").items()
    assert contents()["notes.txt"] == contents("hf")["notes.txt"]
    streamconv.verify("hf", "out", unchecked=True)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_model_that_fits_is_still_checked(architecture):
    hf_folder(architecture)
    assert streamconv.plan("hf", unchecked=True).result == streamconv.plan("hf").result


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_lost_layer_is_named_as_missing(architecture):
    edit(hf_folder(architecture), without="layers.1.")
    with refusal(MismatchError, "missing", "model.layers.1.", "random"):
        streamconv.plan("hf")
    assert noted(streamconv.plan("hf", unchecked=True).notes, "class", "missing", "model.layers.1.")


def test_the_command_to_run_is_given_only_where_a_gap_is_likely():
    def arguments(**options):
        with refusal(MismatchError, "--unchecked") as caught:
            streamconv.plan("hf", **options)
        return caught.value.arguments

    with_a_scale("gemma")
    assert arguments() == ["--unchecked"]
    assert arguments(drop="*.up_proj.*") == arguments(set={"num_hidden_layers": 3}) == []
    edit(hf_folder("gemma"), without="layers.1.mlp.up_proj")
    assert arguments() == []
    with_a_scale("llama")
    assert arguments() == []


def test_the_offered_command_works_and_json_says_unchecked():
    with_a_scale("gemma")
    _, *offered = command("convert", "hf", "out", "--json").stderr.splitlines()[-1].split()
    assert "unchecked" in json.loads(command(*offered).stdout)["result"][0]


@pytest.mark.parametrize("architecture", ["llama", "gemma", "mixtral"])
def test_a_state_dict_still_loses_its_trainers_prefix(architecture):
    model = hf_model(architecture)
    model.config.save_pretrained("in")
    state = {f"net.{name}": tensor for name, tensor in (model.state_dict() | {SCALE: torch.ones(48)}).items()}
    torch.save(state | {"criterion.weight": torch.ones(3)}, "in/last.ckpt")
    assert is_unchecked(streamconv.convert("in", "out", unchecked=True).plan)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert set(info["unexpected_keys"]) == {SCALE, "criterion.weight"}
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)

    assert is_unchecked(streamconv.convert("in", "as stored", unchecked=True, from_="none").plan)
    assert tensors("as stored").keys() == {*state, "criterion.weight"}
    assert os.path.exists("as stored/config.json")


@pytest.mark.parametrize(
    ("name", "outside"), [("model.safetensors", "head.weight"), ("last.safetensors", "lm_head.weight")]
)
def test_a_prefix_stays_where_it_may_be_the_models_own_or_two_names_would_meet(name, outside):
    model = hf_model("gemma")
    model.config.save_pretrained("in")
    state = {f"net.{key}": tensor.clone() for key, tensor in model.state_dict().items()} | {outside: torch.ones(2, 2)}
    save_file(state, f"in/{name}")
    streamconv.convert("in", "out", unchecked=True)
    assert_same_bits(tensors(), state)


@pytest.mark.parametrize("file", ["one.safetensors", "one.pt"])
def test_one_file_encloses_the_config(file):
    with_a_scale("llama")
    assert is_unchecked(streamconv.convert("hf", file, unchecked=True, dtype="bfloat16").plan)
    streamconv.convert(file, "out", unchecked=True)
    assert_same_bits(tensors(), {name: tensor.bfloat16() for name, tensor in tensors("hf").items()})
    assert document("out/config.json")["model_type"] == "llama"


def test_an_adapter_merges_into_an_unchecked_base():
    base = transformers.AutoModelForCausalLM.from_pretrained(with_a_scale("llama"))
    adapted = adapt(base, target_modules=["q_proj", "up_proj"])
    assert is_unchecked(streamconv.convert("hf", "out", lora="adapter", unchecked=True).plan)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_pipelines_part_may_be_unchecked():
    tiny("BertModel").save_pretrained("in/text_encoder")
    edit("in/text_encoder", without="layer.1.output.dense")
    write("in/model_index.json", {"_class_name": "Mine", "text_encoder": ["transformers", "BertModel"]})
    with refusal(MismatchError, "--unchecked"):
        streamconv.convert("in", "out")
    assert "unchecked" in streamconv.convert("in", "out", unchecked=True).plan.result[1]


@pytest.mark.parametrize(
    ("destination", "options"), [("out", {"to": "meta"}), ("out.gguf", {}), ("out", {"from_": "hf"})]
)
def test_what_is_rearranged_is_always_checked(destination, options):
    with_a_scale("llama")
    with refusal(MismatchError, "--unchecked", "--to"):
        streamconv.convert("hf", destination, unchecked=True, **options)


def test_a_trainers_layout_is_always_checked():
    fused(fused_state() | {"layers.0.attn.q_norm.weight": torch.ones(8)})
    with refusal(MismatchError, "--unchecked", "--to"):
        streamconv.convert("checkpoint", "out", unchecked=True)


@pytest.mark.parametrize(
    "more",
    [
        {"model.layers.0.mlp.up_proj.lora_A.default.weight": torch.ones(2, 48)},
        {"model.layers.0.mlp.up_proj.weight": torch.ones(2, 48, dtype=torch.int8)},
    ],
    ids=["unmerged adapter", "undeclared quantization"],
)
def test_what_no_class_would_load_rightly_is_still_refused(more):
    edit(hf_folder("gemma"), more=more)
    with refusal(MismatchError, "up_proj") as caught:
        streamconv.convert("hf", "out", unchecked=True)
    assert "--unchecked" not in str(caught.value)


def test_a_stored_rope_table_is_still_checked():
    edit(with_a_scale("llama"), more={"model.layers.0.self_attn.rotary_emb.inv_freq": torch.tensor([1, 0.9, 0.8, 0.7])})
    with refusal(DataError, "RoPE"):
        streamconv.convert("hf", "out", unchecked=True)


DEEPSEEK = "DeepseekV3ForCausalLM"


def with_own_code(name, own_class=None, config=None, **changes):
    torch.manual_seed(0)
    model = tiny(name)
    model.save_pretrained("in")
    write("in/modeling_mine.py", "raise SystemExit")
    auto_map = {"AutoConfig": "modeling_mine.Config", "AutoModelForCausalLM": f"modeling_mine.{own_class or name}"}
    edit("in", {"auto_map": auto_map} | (config or {}), **changes)
    return model


def assert_copied(*, unchecked):
    assert is_unchecked(streamconv.convert("in", "out").plan) == unchecked
    assert_same_bits(tensors(), tensors("in"))
    assert document("out/config.json").items() >= document("in/config.json").items()
    assert contents()["modeling_mine.py"] == contents("in")["modeling_mine.py"]


@pytest.mark.parametrize("name", [DEEPSEEK, "Phi3ForCausalLM", "LlamaForCausalLM"])
def test_own_code_is_checked_if_transformers_class_of_that_name_fits(name):
    model = with_own_code(name)
    assert_copied(unchecked=False)
    torch.testing.assert_close(logits(reloaded(name, "out")), logits(model))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_checked_deepseek_keeps_its_scales_its_buffers_and_its_draft_layer(model_type):
    fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
    with_own_code(
        DEEPSEEK, config={"model_type": model_type, "num_nextn_predict_layers": 1, "quantization_config": fp8}
    )
    state = tensors("in")
    state |= {name.replace("layers.1.", "layers.2."): tensor for name, tensor in state.items()}
    for name in [name for name in state if "_proj" in name]:
        state |= {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    state |= {f"model.layers.2.{part}.weight": torch.ones(32) for part in ("enorm", "hnorm", "shared_head.norm")}
    edit("in", more=state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert_copied(unchecked=False)
    assert not is_unchecked(streamconv.convert("in", "wide", dtype="bfloat16").plan)
    assert tensors("wide").keys() == {name for name in tensors("in") if "scale_inv" not in name}


@pytest.mark.parametrize(
    "changes",
    [
        {"more": {SCALE: torch.ones(32)}},
        {"more": {"vision_tower.weight": torch.ones(2, 2)}},
        {"without": "layers.1.mlp.down_proj"},
        {"without": "lm_head"},
        {"config": {"intermediate_size": 7}},
        {"own_class": "MineForCausalLM"},
    ],
    ids=["extra", "another part", "missing", "no head", "shape", "another name"],
)
def test_own_code_that_differs_is_unchecked_and_not_refused(changes):
    with_own_code("Phi3ForCausalLM", **changes)
    assert_copied(unchecked=True)


def test_a_state_dict_with_own_code_is_checked_only_under_the_names_on_disk():
    model = with_own_code(DEEPSEEK)
    on_disk = tensors("in")
    os.remove("in/model.safetensors")
    for state, unchecked in ((on_disk, False), (model.state_dict(), True)):
        torch.save({f"net.{name}": tensor for name, tensor in state.items()}, "in/last.ckpt")
        plan = streamconv.plan("in")
        assert (is_unchecked(plan), {tensor.name for tensor in plan.tensors}) == (unchecked, state.keys())


def test_own_code_keeps_the_parts_that_it_may_load_from_subfolders():
    with_own_code("Phi3ForCausalLM")
    tiny("BertModel").save_pretrained("in/helper")
    assert_copied(unchecked=False)
    assert os.path.exists("out/helper/model.safetensors")
