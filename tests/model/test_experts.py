"""Tensors that transformers fuses in memory are written as `save_pretrained` writes them."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import MismatchError
from tests.support.adapters import adapt
from tests.support.classes import logits, reloaded, tiny
from tests.support.distributed import save_dcp
from tests.support.fsdp import save_dtensors
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, raised, write
from tests.support.quantizers import spread
from tests.support.zero import save_zero

GLM = "Glm4MoeForCausalLM"
_TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
_TOWER = {"hidden_size": 32, "intermediate_size": 24, "depth": 1, "num_heads": 4}
_ERNIE = {"moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": [12, 12]}
_ERNIE_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
# One class for each way of rearranging, with its config's values.
REARRANGED = {
    "PhimoeForCausalLM": _TEXT | {"num_local_experts": 11},  # whose router is renamed too
    "Qwen2MoeModel": _TEXT | {"num_experts": 3, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 8},
    "GptOssForCausalLM": _TEXT | {"num_local_experts": 4, "head_dim": 8},  # which stays fused
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": _TEXT | {"num_experts": 4, "moe_intermediate_size": 16},
        "vision_config": _TOWER | {"out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    },
    "Ernie4_5_VLMoeForConditionalGeneration": {"text_config": _TEXT | _ERNIE | _ERNIE_ROPE, "vision_config": _TOWER},
    "Molmo2TextModel": _TEXT | {"head_dim": 8, "additional_vocab_size": 3},
    "NomicBertModel": _VISION | {"vocab_size": 64},
    "Step3p7VisionModel": _VISION | {"image_size": 28},  # whose queries and keys are interleaved
}


def save_state(model, state=None):
    """Write the model's state dict and config to `in`, and return what `save_pretrained` writes for it."""
    model.save_pretrained("saved")
    Path("in").mkdir()
    shutil.copy("saved/config.json", "in")
    torch.save(state or model.state_dict(), "in/model.pt")
    return tensors("saved")


@pytest.mark.parametrize("name", REARRANGED)
def test_a_state_dict_becomes_what_save_pretrained_writes(name):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**REARRANGED[name]))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    expected = save_state(model)
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), expected)
    streamconv.verify("in", "out")


def as_dcp(model):
    save_dcp("in", model.state_dict(), 3, axis=lambda name, tensor: tensor.ndim // 2)


def as_fsdp(model):
    save_dtensors(model.state_dict(), name="in/model_world_size_{world}_rank_{rank}.pt")


def as_zero_3(model):
    save_zero(model, 3, dtype=torch.float32, tag=Path("in"))


def as_a_folder(model):
    model.save_pretrained("in", save_original_format=False)


def behind_a_prefix(model):
    Path("in").mkdir()
    save_file({f"net.{name}": tensor for name, tensor in model.state_dict().items()}, "in/last.safetensors")


@pytest.mark.parametrize("save", [as_dcp, as_fsdp, as_zero_3, as_a_folder, behind_a_prefix])
def test_fused_experts_in_any_container(save):
    model = tiny(GLM)
    model.save_pretrained("saved")
    save(model)
    shutil.copy("saved/config.json", "in")
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("saved"))
    torch.testing.assert_close(logits(reloaded(GLM, "out")), logits(model))


def test_from_none_keeps_them_fused_with_their_config():
    model = tiny(GLM)
    save_state(model)
    streamconv.convert("in", "out", from_="none")
    assert_same_bits(tensors(), model.state_dict())
    torch.testing.assert_close(logits(reloaded(GLM, "out")), logits(model))


def test_a_cast_keeps_the_router_in_float32():
    expected = save_state(tiny(GLM))
    streamconv.convert("in", "out", dtype="bf16")
    assert_same_bits(
        tensors(), {name: each if ".gate." in name else each.bfloat16() for name, each in expected.items()}
    )


def test_quantized_experts_stay_with_their_scales_until_they_are_dequantized():
    model, block = tiny(GLM), (4, 8)
    state = model.state_dict()
    for name in [name for name in state if ".experts." in name]:
        codes = state[name].to(torch.float8_e4m3fn)
        scales = torch.rand(len(codes), *(-(-size // side) for size, side in zip(codes.shape[1:], block, strict=True)))
        state[name].copy_(codes.float() * torch.stack([spread(each, codes.shape[1:], block) for each in scales]))
        state |= {name: codes, f"{name}_scale_inv": scales}
    expected = save_state(model, state)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    write("in/config.json", document("in/config.json") | {"quantization_config": settings})
    streamconv.convert("in", "quantized")
    assert_same_bits(tensors("quantized"), state)
    streamconv.convert("in", "out", dtype="fp32")
    assert_same_bits(tensors(), expected)


def test_an_adapter_of_fused_experts_merges_into_them():
    model = tiny(GLM)
    expected = save_state(model)
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapted = adapt(model, target_modules=["q_proj"], target_parameters=parameters)
    streamconv.convert("in", "out", lora="adapter")
    assert tensors().keys() == expected.keys()
    torch.testing.assert_close(logits(reloaded(GLM, "out")), logits(adapted), atol=1e-4, rtol=1e-4)


def test_either_form_loads_into_a_module_and_is_the_same_model():
    model = tiny(GLM)
    save_state(model)
    streamconv.convert("in", "fused", from_="none")
    for source in ("in", "fused", "saved"):
        module = tiny(GLM)
        streamconv.load_into(module, source)
        assert_same_bits(module.state_dict(), model.state_dict())
        assert streamconv.diff(source, "saved").same


def test_unchecked_experts_are_split_too():
    model, extra = tiny(GLM), {"model.layers.0.scale": torch.ones(3)}
    expected = save_state(model, model.state_dict() | extra)
    streamconv.convert("in", "out", unchecked=True)
    assert_same_bits(tensors(), expected | extra)


@pytest.mark.parametrize(
    ("module", "code", "is_split"),
    [
        ("own", "self.experts = nn.ModuleList(MLP(config) for _ in range(count))", True),
        ("own", "self.experts = Experts(config)", False),
        ("own", None, True),
        ("some/repo--own", None, False),
    ],
)
def test_experts_stay_fused_for_code_that_may_hold_them_so(module, code, is_split):
    model = tiny(GLM)
    saved = save_state(model, {f"model.{name}": tensor for name, tensor in model.state_dict().items()})
    write("base/config.json", document("in/config.json") | {"auto_map": {"AutoModelForCausalLM": f"{module}.{GLM}"}})
    Path("in/config.json").unlink()
    if code:
        write("base/own.py", code.encode())
    streamconv.convert("in", "out", config="base")
    assert_same_bits(tensors(), saved if is_split else model.state_dict())


def test_a_tied_head_that_is_stored_alone_takes_the_embeddings_name():
    model = tiny(GLM)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.model.embed_tokens.weight
    expected = save_state(model, {name: each for name, each in model.state_dict().items() if "embed" not in name})
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), expected)


def test_a_stack_of_the_wrong_shape_is_refused_by_its_own_name():
    model, name = tiny(GLM), "model.layers.1.mlp.experts.gate_up_proj"
    state = model.state_dict()
    save_state(model, state | {name: state[name][:-1]})
    with raised(MismatchError, "gate_up_proj"):
        streamconv.plan("in")
