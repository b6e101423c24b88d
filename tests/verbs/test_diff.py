"""`diff`: which sources are the same model, and what it says of those that are not."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.diffs import UP, assert_figures, assert_same, edited, mattering
from tests.support.megatron_runs import train
from tests.support.models import LinearGpt2, meta_state, nanogpt_state
from tests.support.numpy_models import random_adapter, random_llama
from tests.support.outputs import tensors
from tests.support.plain import command, document, mentions, noted, refusal, write
from tests.support.quantizers import fp8_folder
from tests.support.servers import FileServer
from tests.support.sources import hf_folder, hf_model, llmc_gpt2, meta, tiny_pipeline


@pytest.mark.parametrize("layout", ["meta", "llama-fused", "megatron", "llmc"])
def test_a_model_is_the_same_in_every_layout(layout, small_tiles):
    hf_folder("llama", rms_norm_eps=1e-6 if layout == "llama-fused" else 1e-5)
    streamconv.convert("hf", "out", to=layout)
    assert assert_same("hf", "out").tensors.keys() == tensors("hf").keys()
    assert_same("out", "hf")


def test_figures_are_under_hugging_faces_names():
    state = meta_state()
    meta(state, 2, folder="a")
    changed = state | {"layers.1.feed_forward.w3.weight": state["layers.1.feed_forward.w3.weight"] + 0.25}
    meta(changed, folder="b")
    found = streamconv.diff("a", "b")
    assert [name for name, tensor in found.tensors.items() if not tensor.same] == [UP.format(1)]
    assert_figures(found.tensors[UP.format(1)], *(each["layers.1.feed_forward.w3.weight"] for each in (state, changed)))


def test_the_command_folds_layers_and_exits_by_the_verdict():
    state = tensors(hf_folder("llama"))
    assert command("diff", "hf", "hf", "-q").returncode == 0
    edited("hf", weights=state | {UP.format(i): state[UP.format(i)] * (2 + i) for i in (0, 1)}, rms_norm_eps=0.1)
    done = command("diff", "hf", "b")
    assert (done.returncode, done.stderr) == (1, "")
    largest = max(state[UP.format(i)].abs().max() * (1 + i) for i in (0, 1))
    assert mentions(done.stdout, UP.format("{0-1}"), f"{largest:.3g}", "relative 2", "7,680 of 7,680")
    assert "rms_norm_eps: 1e-06 in A, 0.1 in B" in done.stdout
    assert f"{UP.format(0)}: largest" in command("diff", "hf", "b", "-v").stdout
    done = command("diff", "hf", "b", "--json", "--b-set", "rms_norm_eps=1e-6", "--set", "hidden_act=gelu")
    data = json.loads(done.stdout)
    assert (done.returncode, data["same"]) == (1, False)
    assert data["config"] == {"hidden_act": {"a": "gelu", "b": "silu", "matters": True}}
    assert data["tensors"][UP.format(0)]["relative"] == pytest.approx(1)


@pytest.mark.parametrize("arguments", [["absent"], ["absent", "--json"], ["hf", "--max-memory", "20MiB"]])
def test_an_error_exits_with_2(arguments):
    assert command("diff", hf_folder("llama"), *arguments).returncode == 2


def test_a_result_that_cannot_be_printed_is_no_difference():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed:
        assert (
            subprocess.run(
                [sys.executable, "-m", "streamconv", "diff", hf_folder("llama"), "hf"], stdout=closed
            ).returncode
            == 2
        )


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance", "same"),
    [
        ([1.0, 100.0], [1.0, 100.25], 0.25, True),
        ([1.0, 100.0], [1.0, 100.25], 0.24, False),
        ([0.0, torch.nan], [0.125, torch.nan], 0.25, True),
        ([0.0, 1.0], [0.125, torch.nan], 9, False),
        ([0.0, 1.0], [0.125, torch.inf], 9, False),
        ([0, 1], [0, 2], 9, False),
        ([0.0, 1.0], [0.125, 1.0, 2.0], 9, False),
    ],
)
def test_the_tolerance_is_absolute_and_for_finite_floats(ours, theirs, tolerance, same):
    save_file({"w": torch.tensor(ours)}, "a.safetensors")
    save_file({"w": torch.tensor(theirs)}, "b.safetensors")
    for pair in (("a.safetensors", "b.safetensors"), ("b.safetensors", "a.safetensors")):
        assert streamconv.diff(*pair, tolerance=tolerance).same == same


def test_a_cast_within_tolerance():
    streamconv.convert(hf_folder("qwen2"), "out", dtype="bf16")
    largest = max(float((tensor - tensor.bfloat16()).abs().max()) for tensor in tensors("hf").values())
    done = command("diff", "hf", "out", "--tolerance", str(largest), "--json")
    assert done.returncode == 0 and any(each["tolerated"] for each in json.loads(done.stdout)["tensors"].values())
    assert not streamconv.diff("hf", "out", tolerance=0.99 * largest).same
    assert not streamconv.diff("hf", edited("out", rms_norm_eps=1e-5), tolerance=1).same
    for bad in (-1, torch.nan, torch.inf, "0.1", True):
        with refusal(streamconv.UsageError, "--tolerance"):
            streamconv.diff("hf", "out", tolerance=bad)


def test_each_side_has_its_own_options():
    train(step=100)
    train(step=200)
    assert not streamconv.diff("run", "run", step=100).same
    assert_same("run", "run", step=100, b_options={"step": 100})
    with refusal(streamconv.SourceError, 300, "--b-"):
        streamconv.diff("run", "run", b_options={"step": 300})
    for options in ({"to": "llmc"}, {"b_options": {"max_memory": "1GB"}}, {"b_options": "step"}):
        with refusal(streamconv.UsageError):
            streamconv.diff("run", "run", **options)
    with refusal(streamconv.ResourceError, "--max-memory"):
        streamconv.diff("run", "run", max_memory="20MiB")


def test_the_arguments_that_get_past_an_error_in_b_are_bs():
    random_adapter(["model.layers.0.self_attn.q_proj"], novel_setting=True)
    random_llama()
    with refusal(streamconv.ConfigError, "novel_setting") as caught:
        streamconv.diff("hf", "hf", b_options={"lora": "adapter"})
    assert caught.value.arguments == ["--b-ignore-key", "novel_setting"]
    assert not streamconv.diff("hf", "hf", b_options={"lora": "adapter"} | caught.value.keywords["b_options"]).same


def test_a_cast_is_the_same_only_when_it_is_asked_for():
    streamconv.convert(hf_folder("qwen2"), "out", dtype="bf16")
    found = streamconv.diff("hf", "out")
    assert (found.same, found.rounded) == (False, ("B", "bfloat16"))
    assert found.verdict.startswith("B is A rounded to bfloat16")
    assert_same("hf", "out", dtype="bf16")


def test_an_adapter_in_its_bases_folder_is_part_of_the_model():
    hf_folder("llama")
    write("hf/adapter_config.json", {"peft_type": "LORA", "r": 1})
    save_file({"x.lora_A.weight": torch.ones(1, 2)}, "hf/adapter_model.safetensors")
    assert_same("hf", edited("hf"))
    save_file({"x.lora_A.weight": torch.zeros(1, 2)}, "b/adapter_model.safetensors")
    assert mattering(streamconv.diff("hf", "b")) == {"adapter_model.safetensors:sha256"}


def test_a_pipeline_with_its_scheduler():
    pipeline = tiny_pipeline()
    pipeline.save_pretrained("a")
    pipeline.save_pretrained("b", safe_serialization=False)
    assert_same("a", "b")
    scheduler = "scheduler/scheduler_config.json"
    assert mattering(streamconv.diff("a", edited("a", "c", file=scheduler, beta_end=0.5))) == {f"{scheduler}:beta_end"}
    assert_same("a", "c", set={f"{scheduler}:beta_end": 0.5})
    edited("a", "d", file="unet/config.json", norm_eps=0.5)
    assert mattering(streamconv.diff("a", "d")) == {"unet/config.json:norm_eps"}
    pipeline.unet.conv_in.bias.data += 1
    pipeline.save_pretrained("e")
    assert [name for name, tensor in streamconv.diff("a", "e").tensors.items() if not tensor.same] == [
        "unet/conv_in.bias"
    ]


def test_adapters():
    import peft

    targets = ["q_proj", "v_proj"]
    model = peft.get_peft_model(hf_model("llama"), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    model.save_pretrained("a")
    file = "adapter_config.json"
    backwards = document(f"a/{file}")["target_modules"][::-1]
    assert_same("a", edited("a", file=file, target_modules=backwards, without=["use_rslora"]))
    assert mattering(streamconv.diff("a", edited("a", file=file, lora_alpha=1))) == {f"{file}:lora_alpha"}
    hf_model("llama").save_pretrained("base")
    base = type(model.get_base_model()).from_pretrained("base")
    streamconv.convert("base", "merged", lora="a")
    assert_same("merged", "base", b_options={"lora": "a"})
    found = streamconv.diff("base", "merged")
    merged = peft.PeftModel.from_pretrained(base, "a").merge_and_unload().state_dict()
    changed = {name for name, tensor in tensors("base").items() if not torch.equal(tensor, merged[name])}
    assert {name for name, tensor in found.tensors.items() if not tensor.same} == changed


def test_quantized_and_dequantized():
    weights = {"x.weight": fp8_folder(), "norm": torch.ones(3)}
    write("b/config.json", {"model_type": "deepseek_v3"})
    save_file(weights, "b/model.safetensors")
    assert noted(assert_same("in", "b").notes, "dtype", "fp8")
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, "b/model.safetensors")
    assert streamconv.diff("in", "b").rounded == ("B", "bfloat16")


def test_two_quantized_models_differ_in_their_activations_scales():
    fp8_folder()
    state = tensors("in")
    for name, scale in (("a", 1.0), ("b", 2.0)):
        write(f"{name}/config.json", document("in/config.json"))
        save_file(state | {"x.input_scale": torch.tensor(scale)}, f"{name}/model.safetensors")
    assert_same("a", "a")
    assert streamconv.diff("a", "b").tensors["x.input_scale"].largest == 1


def test_a_scheme_that_cannot_be_undone_is_compared_as_stored():
    fp8_folder(quant_method="gptq", bits=8)
    assert "x.weight_scale_inv" in assert_same("in", edited("in")).tensors
    settings = document("in/config.json")["quantization_config"] | {"bits": 4}
    assert mattering(streamconv.diff("in", edited("in", quantization_config=settings))) == {"quantization_config.bits"}


@pytest.mark.parametrize("remote_side", [0, 1])
def test_a_remote_source_is_fetched_once(remote_side, small_tiles):
    file = llmc_gpt2(state=nanogpt_state(LinearGpt2(layers=1, width=24)))
    streamconv.convert(file, "out")
    with FileServer(".") as server:
        sources = ["out", "out"]
        sources[remote_side] = f"{server.url}/{file}"
        progress = []
        assert_same(*sources, progress=lambda *counts: progress.append(counts))
    assert server.bytes_sent < 2.5 * file.stat().st_size
    assert progress[-1][0] == progress[-1][1] == sum(tensor.nbytes for tensor in tensors().values())
