import copy

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

import streamconv
from tests.support import classes
from tests.support.models import TOKENS, LinearGpt2, nanogpt_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import refusal
from tests.support.sources import fused, hf_folder, hf_model, llmc_gpt2
from tests.support.stages import count_stages, each_stage


@pytest.mark.parametrize("layout", ["gpt2-linear", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_each_parameter_keeps_its_dtype_its_memory_and_its_ties(layout, dtype):
    original, module = LinearGpt2(), LinearGpt2().to(dtype)
    module.pos_embed.weight.data = module.pos_embed.weight.data.T.contiguous().T
    addresses = [parameter.data_ptr() for parameter in module.parameters()]
    report = streamconv.load_into(module, llmc_gpt2(state=nanogpt_state(original)), layout=layout)
    assert_same_bits(module.state_dict(), original.to(dtype).state_dict())
    assert [parameter.data_ptr() for parameter in module.parameters()] == addresses
    assert module.lm_head.weight is module.tok_embed.weight
    assert (report.loaded, report.missing, report.unexpected) == (list(module.state_dict()), [], [])


def test_a_lone_file_needs_no_head_count():
    save_file(tensors(hf_folder("gpt2")), "lone.safetensors")
    module = LinearGpt2()
    streamconv.load_into(module, "lone.safetensors", layout="gpt2-linear")
    assert_logits(module(), "hf")


@pytest.mark.parametrize("tied", [True, False])
def test_a_transformers_model_takes_a_training_checkpoint(tied):
    module = hf_model("llama", rope_theta=5e5, tie_word_embeddings=tied)
    streamconv.load_into(module, fused())
    streamconv.convert("checkpoint", "out")
    assert_logits(module(TOKENS).logits[0].detach())


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2"])
def test_a_transformers_model_takes_its_own_folder(architecture):
    module = hf_model(architecture, tie_word_embeddings=True)
    streamconv.load_into(module, hf_folder(architecture, tie_word_embeddings=True))
    assert_logits(module(TOKENS).logits[0].detach(), "hf")


@pytest.mark.parametrize(
    "name",
    [
        "GPTNeoXForCausalLM",
        "ViTForImageClassification",
        "Dinov2Model",
        "DeepseekV3ForCausalLM",
        "LlavaForConditionalGeneration",
        "Wav2Vec2ForCTC",
    ],
)
def test_a_class_whose_names_in_memory_are_not_those_on_disk(name):
    saved, module = classes.tiny(name), classes.tiny(name)
    saved.save_pretrained("hf")
    streamconv.load_into(module, "hf")
    assert_same_bits(module.state_dict(), saved.state_dict())


def test_older_names_and_stale_buffers_load_but_a_stray_weight_does_not():
    saved, module = classes.tiny("BertModel"), classes.tiny("BertModel")
    state = {f"bert.{name}".replace("Norm.weight", "Norm.gamma"): t for name, t in saved.state_dict().items()}
    state["bert.embeddings.position_ids"] = torch.arange(24)[None]
    torch.save(state, "w.pt")
    streamconv.load_into(module, "w.pt")
    assert_same_bits(module.state_dict(), saved.state_dict())
    torch.save(state | {"bert.encoder.layer.0.gate.weight": torch.ones(2)}, "w.pt")
    with refusal(streamconv.MismatchError, "bert.encoder.layer.0.gate.weight"):
        streamconv.load_into(module, "w.pt")


def test_any_module_takes_its_own_names():
    saved, module = (torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)) for _ in range(2))
    saved(torch.randn(2, 2, 4, 4))
    torch.save({"model": saved.state_dict()}, "w.pt")
    streamconv.load_into(module, "w.pt")
    assert_same_bits(module.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("sizes", "field", "name"),
    [
        ({"layers": 1}, "unexpected", "blocks.1.ln1.scale"),
        ({"layers": 3}, "missing", "blocks.2.ln1.scale"),
        ({"bias": False}, "unexpected", "blocks.0.attn.qkv.bias"),
        ({"positions": 8}, "mismatched", "pos_embed.weight"),
    ],
)
def test_a_mismatch_leaves_the_module_untouched(sizes, field, name):
    module, source = LinearGpt2(**sizes), hf_folder("gpt2")
    before = copy.deepcopy(module.state_dict())
    with refusal(streamconv.MismatchError) as caught:
        streamconv.load_into(module, source, layout="gpt2-linear", strict=field != "mismatched")
    assert name in getattr(caught.value.report, field)
    assert_same_bits(module.state_dict(), before)
    if field != "mismatched":
        assert name in getattr(streamconv.load_into(module, source, layout="gpt2-linear", strict=False), field)
        assert torch.equal(module.final_ln.scale, tensors(source)["transformer.ln_f.weight"])


@pytest.mark.parametrize(("config", "cause"), [({"tie_word_embeddings": False}, "ties"), ({}, "float16")])
def test_values_that_do_not_fit_leave_it_untouched_too(config, cause):
    model, module = hf_model("gpt2", **config), LinearGpt2().half()
    model.transformer.ln_f.bias.data[3] = 1e6
    model.save_pretrained("hf")
    before = copy.deepcopy(module.state_dict())
    with refusal(streamconv.DataError, cause):
        streamconv.load_into(module, "hf", layout="gpt2-linear")
    assert_same_bits(module.state_dict(), before)


def test_a_module_without_memory_is_refused():
    source = llmc_gpt2()
    with refusal(streamconv.UsageError, "to_empty"):
        streamconv.load_into(LinearGpt2().to("meta"), source)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.module = torch.nn.Parameter(torch.randn(2, 2)), torch.nn.Linear(2, 2, bias=False)


def test_only_real_wrappers_are_seen_through():
    saved, module = Own(), Own()
    torch.save(torch.nn.DataParallel(saved).state_dict(), "w.pt")
    streamconv.load_into(torch.nn.DataParallel(module), "w.pt")
    assert_same_bits(module.state_dict(), saved.state_dict())


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float8_e4m3fn])
def test_floats_are_not_squeezed_into_types_that_need_a_scale(dtype):
    save_file({"w": torch.tensor([0.3, 1000])}, "w.safetensors")
    module = torch.nn.Module()
    module.register_buffer("w", torch.zeros(2, dtype=dtype))
    with refusal(streamconv.MismatchError, str(dtype).removeprefix("torch.")):
        streamconv.load_into(module, "w.safetensors")


def test_a_tensor_larger_than_a_tile_goes_in_box_by_box(monkeypatch):
    from streamconv.verbs import load_into

    make_budget = load_into.make_budget
    monkeypatch.setattr(load_into, "make_budget", lambda *args: replace(make_budget(*args), tile=1000))
    original, module = LinearGpt2(), LinearGpt2()
    streamconv.load_into(module, llmc_gpt2(state=nanogpt_state(original)))
    assert_same_bits(module.state_dict(), original.state_dict())


def test_a_module_is_validated_by_its_own_names_and_not_by_the_config_beside_them():
    saved, module = (torch.nn.ModuleDict({"net": hf_model("qwen2"), "probe": torch.nn.Linear(2, 2)}) for _ in range(2))
    saved.net.config.save_pretrained("in")
    torch.save(saved.state_dict(), "in/model.pt")
    streamconv.load_into(module, "in")
    assert_same_bits(module.state_dict(), saved.state_dict())


def test_without_strict_a_folder_may_lack_a_tensor():
    report = streamconv.load_into(hf_model("llama"), hf_folder("llama"), strict=False, drop="lm_head.weight")
    assert report.missing == ["lm_head.weight"]


@pytest.mark.parametrize("source", ["folder", "llm.c"])
@pytest.mark.parametrize("module", [LinearGpt2, lambda: hf_model("gpt2")])
def test_each_stage_of_the_pipeline_runs_once(source, module):
    path, module = hf_folder("gpt2") if source == "folder" else llmc_gpt2(), module()
    assert count_stages(lambda: streamconv.load_into(module, path)) == each_stage(1)
