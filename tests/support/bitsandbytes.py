"""Weights and models that the real bitsandbytes quantizes. Its own dequantizing is the oracle."""

import bitsandbytes.functional as bnb
import bitsandbytes.nn.modules
import torch
import transformers

from tests.support.classes import tiny

# On a processor with AVX512-BF16, a layer's first forward pass would repack its weights, which fails for tiny ones.
bitsandbytes.nn.modules.has_avx512bf16 = lambda: False

FORMS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "labelled": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.float32},
    "int8": {"load_in_8bit": True},
}


def four_bits(name, weight, quant_type="nf4", **settings):
    """The tensors that are saved for this weight, and the values that they stand for."""
    codes, state = bnb.quantize_4bit(weight, quant_type=quant_type, **settings)
    companions = {f"{name}.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
    return {name: codes} | companions, bnb.dequantize_4bit(codes, state)


def eight_bits(module, weight):
    """The same for int8."""
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    order = torch.tensor(0, dtype=torch.uint8)
    saved = {f"{module}.weight": codes, f"{module}.SCB": scales, f"{module}.weight_format": order}
    return saved, bnb.int8_vectorwise_dequant(codes, scales)


def quantized_model(name, form="nested", dtype=torch.float32, shard="1GB", **settings):
    """Save a tiny model of this class in `plain` and quantized in `in`, and return the second as it loads."""
    model_class = getattr(transformers, name)
    tiny(name).to(dtype).save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**FORMS[form] | settings)
    model = model_class.from_pretrained("plain", quantization_config=config, device_map="cpu")
    model.save_pretrained("in", max_shard_size=shard)
    return model_class.from_pretrained("in", device_map="cpu")
