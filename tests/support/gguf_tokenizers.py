"""Tokenizers that their own libraries trained, a tiny model for each, and the ids that llama.cpp gives from a file."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import streamconv
from tests.support.llama_cpp import library
from tests.support.plain import document, write
from tests.support.tokenizer_oracle import AS_LLAMA, corpus, train_sentencepiece, varied_texts

ROWS = 420
SPECIAL = ["<|begin|>", "<|stop|>", "<|turn|>"]
TEXTS = [*varied_texts(200), "the<|turn|>cat <|stop|>", "a.B c'S 1234567 /\n/ x\r\n\r\n  y"]
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids"]}
NAMED = GENERIC | {"bos_token": SPECIAL[0], "eos_token": SPECIAL[1]}
# As the models' own tokenizer.json files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = [r"[\p{Han}]+", _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*", *LLAMA3.split("|")[-5:]]


def tiny_model(folder="in", rows=ROWS, **config):
    width, layer = 32, "model.layers.0"
    shapes = {"model.embed_tokens": (rows, width), "model.norm": (width,), "lm_head": (rows, width)}
    shapes |= {f"{layer}.self_attn.{x}_proj": (width, width) for x in "qkvo"}
    shapes |= {f"{layer}.mlp.{x}_proj": (width, width) for x in ("gate", "up", "down")}
    shapes |= {f"{layer}.{x}_layernorm": (width,) for x in ("input", "post_attention")}
    sizes = {"vocab_size": rows, "num_hidden_layers": 1, "hidden_size": width, "intermediate_size": width}
    identity = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_attention_heads": 2}
    write(f"{folder}/config.json", identity | sizes | config)
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def splitting(*patterns, behavior="isolated", invert=False):
    steps = [pre_tokenizers.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@cache
def _trained_bytes(special):
    """Trained on whole lines, so that its merges cross any border between words that a pre-tokenizer misses."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting(), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    lines = [*corpus(), *TEXTS[-1:] * 300]
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=ROWS - 20, **options))
    tokenizer.add_special_tokens(list(special))
    return tokenizer.to_str()


def byte_level(pre_tokenizer=None, *, framing=None, special=SPECIAL, ignore_merges=False):
    tokenizer = Tokenizer.from_str(_trained_bytes(tuple(special)))
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.model.ignore_merges = ignore_merges
    if framing:
        ids = [(token, tokenizer.token_to_id(token)) for token in special]
        tokenizer.post_processor = processors.TemplateProcessing(single=framing, special_tokens=ids)
    return tokenizer


def saved(tokenizer, folder="in", settings=NAMED, **config):
    """A tiny model with this tokenizer.json and this tokenizer_config.json."""
    write(f"{folder}/tokenizer.json", tokenizer.to_str())
    write(f"{folder}/tokenizer_config.json", settings)
    return tiny_model(folder, **config)


def with_pieces(folder="in", **options):
    """A tiny model with only a tokenizer.model."""
    write(f"{folder}/tokenizer.model", train_sentencepiece(**AS_LLAMA | options))
    return tiny_model(folder)


def edit_json(path, change):
    content = document(path)
    change(content)
    write(path, content)


def to_gguf(folder="in", **options):
    """Convert the folder to FOLDER.gguf, and return the notes."""
    return streamconv.convert(folder, f"{folder}.gguf", overwrite=True, **options).plan.notes


def in_libllama(*paths, texts=TEXTS):
    """For each file: the `ids` of each text, those `decoded`, and the ids that it `stops` at."""
    script = Path(__file__).with_name("libllama.py")  # in a process of its own, since the library may abort
    command = [sys.executable, "-I", script, library("libllama.so"), write("texts.json", texts), *paths]
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return json.loads(done.stdout)
