"""--dtype: which tensors a cast changes, and which it leaves as they are."""

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import streamconv
from streamconv.hf import catalogue
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import handmade_safetensors, header_entry, noted, write
from tests.support.sources import hf_folder


def test_a_cast_touches_floats_alone_and_keeps_every_tensor_aligned():
    state = {
        "bytes": torch.ones(3, dtype=torch.uint8),
        "x": torch.randn(5),
        "step": torch.tensor(7),
        "empty": torch.ones(0, 4),
    }
    save_file(state | {"z": torch.ones(2, dtype=torch.complex64)}, "w.safetensors", {"note": "kept", "token": "k3y4nn"})
    plan = streamconv.convert("w.safetensors", "out", dtype="FP16").plan
    state |= {"x": state["x"].half(), "empty": state["empty"].half(), "z": torch.ones(2, dtype=torch.complex64)}
    assert_same_bits(tensors(), state)
    assert all(offset % tensor.dtype.size == 0 for tensor, offset in plan.files[0].placed())
    assert safe_open("out/model.safetensors", "pt").metadata() == {"format": "pt", "note": "kept"}


def test_unaligned_data_casts_rightly():
    values = torch.randn(1000)
    handmade_safetensors(
        {"b": header_entry([1], [0, 1], "U8"), "w": header_entry([1000], [1, 4001])}, b"\1" + values.numpy().tobytes()
    )
    streamconv.convert("w.safetensors", "out", dtype="bf16")
    assert torch.equal(tensors()["w"], values.bfloat16())


def test_a_routers_selection_bias_stays_float32_whatever_the_class():
    state = {f"moe.{name}": torch.randn(4) for name in ("gate.e_score_correction_bias", "expert_bias", "gate.bias")}
    rounded = {"moe.gate.weight": torch.randn(4, 2).half(), "moe.up.bias": torch.randn(4)}
    save_file(state | rounded, write("in/model.safetensors", b""))
    write("in/config.json", {"model_type": "mine", "auto_map": {"AutoModel": "other/repo--mine.Mine"}})
    streamconv.convert("in", "out", dtype="bf16")
    assert_same_bits(tensors(), state | {name: tensor.bfloat16() for name, tensor in rounded.items()})


def test_a_cast_leaves_in_float32_what_transformers_does():
    import transformers

    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    hf_folder("glm4_moe", head_dim=8, **sizes)
    notes = streamconv.convert("hf", "out", dtype="bf16").plan.notes
    loaded = transformers.AutoModelForCausalLM.from_pretrained("hf", dtype=torch.bfloat16).state_dict()
    expected = {name for name, tensor in loaded.items() if tensor.dtype == torch.float32}
    kept = {name for name, tensor in tensors().items() if tensor.dtype == torch.float32}
    assert kept >= expected != set()
    if transformers.__version__ == catalogue.version():  # older ones keep fewer
        assert kept == expected
    assert noted(notes, "dtype", "e_score_correction_bias")


def test_a_cast_leaves_in_float32_what_diffusers_does():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    kind = diffusers.WanTransformer3DModel
    kind(num_layers=1, **sizes).save_pretrained("in")
    streamconv.convert("in", "out", dtype="bf16")
    assert_same_bits(*(kind.from_pretrained(path, torch_dtype=torch.bfloat16).state_dict() for path in ("out", "in")))
