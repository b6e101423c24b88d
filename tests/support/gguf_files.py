"""Small models with tokenizers, and what llama.cpp and the `gguf` package make of GGUF files."""

import json
import subprocess
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers

from tests.support.llama_cpp import program
from tests.support.sources import hf_model
from tests.support.tokenizer_oracle import corpus

VOCAB, END = 320, "<|endoftext|>"
TEXT = "The cat sat then, and there it's 12345 (x) banana; naïve café Привет 日本語. " * 2
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
# For each architecture, the settings that llama.cpp can compute.
SETTINGS = {
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": MOE,
}


@cache
def _tokenizer_json():
    """With Qwen's word splitting, which transformers 5 gives any Qwen2's tokenizer whatever its file says."""
    trained = transformers.Qwen2Tokenizer().backend_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 3, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    trained.train_from_iterator(corpus(), trainer)
    return trained.to_str()


def save_tokenizer(folder):
    backend = tokenizers.Tokenizer.from_str(_tokenizer_json())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)


def saved_model(architecture, folder="hf", width=64, dtype=torch.float32, **config):
    """Save a model whose every parameter is random, with a tokenizer that the `tokenizers` package has trained."""
    if architecture == "gpt2":
        sizes = {"n_embd": width, "n_head": 4, "n_positions": 256}
    else:
        sizes = {"hidden_size": width, "intermediate_size": width, "max_position_embeddings": 256}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}
    model = hf_model(architecture, **sizes | ids | SETTINGS.get(architecture, {}) | config)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.data = noise / width**0.5 if parameter.ndim > 1 else 1 + noise / 4
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return model


def run(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, timeout=900, input=b"")
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def widened(path):
    """The file as llama-quantize dequantizes it. With quantized weights, llama.cpp would round the activations too."""
    run("llama-quantize", "--allow-requantize", path, "widened.gguf", "f32", 1)
    return "widened.gguf"


def in_llama_cpp(path, text=TEXT, options=()):
    """The ids that llama.cpp gives the text, and its logits for the next token."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--no-escape", "-t", 1, *options]
    run("llama-debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", "logits", *exact)
    stem = f"logits/llamacpp-{Path(path).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), torch.from_numpy(np.fromfile(f"{stem}.bin", "f4"))


@torch.no_grad()
def in_transformers(folder, text=TEXT):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return ids, model(torch.tensor([ids])).logits[0, -1]


def assert_same_outputs(path, folder, within=2e-3, text=TEXT):
    (ids, logits), (expected_ids, expected) = in_llama_cpp(path, text), in_transformers(folder, text)
    assert ids == expected_ids
    # Softmax ignores an offset that all logits share. The real GPT-2 has a large one, whose rounding would dominate.
    assert (logits - expected).std() < within * expected.std()


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def rewritten(path, target, keys=None, tensors=None, alignment=None):
    """Write the file again with the `gguf` package, with these keys and tensors changed. None removes one."""
    reader = gguf.GGUFReader(path)
    keys = dict(keys or {})
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if key not in keys and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())
