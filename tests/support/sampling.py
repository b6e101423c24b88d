"""References and tokenizers for `sample`, made without streamconv, and its advice applied as a user would."""

import re
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import streamconv
from tests.support.plain import write


def save_reference(model, blocks, ids, path="reference.pt", logits_of=lambda out: out.logits):
    """The lines of docs/sampling.md."""
    layers = []

    def keep(module, inputs, out):
        layers.append((out[0] if isinstance(out, tuple) else out).clone())

    hooks = [block.register_forward_hook(keep) for block in blocks]
    with torch.no_grad():
        torch.save({"ids": ids, "logits": logits_of(model(ids)), "layers": layers}, path)
    for hook in hooks:
        hook.remove()
    return path


def blocks_of(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.model.layers


def letters_tokenizer(path):
    """100 tokens: a character each, after <s>, which begins every text."""
    tokens = ["<pad>", "<s>", "</s>", *string.printable[:97]]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split("\n", "isolated"), decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    write(path, tokenizer.to_str())
    return tokenizer


def with_fix(diagnosis, **options):
    """The options after its advice, with the layout's lines replaced in mine.toml."""
    options = options | {"set": options.get("set", {}) | diagnosis.set}
    if not diagnosis.rules:
        return options
    text = streamconv.layouts(diagnosis.layout)
    for line in diagnosis.rules:
        old = rf"(?ms)^{re.escape(line.partition(' = ')[0])} = ([^\n]*\[\n.*?^\][^\n]*|[^\n]*)$"
        text, count = re.subn(old, line, text)
        assert count == 1
    Path("mine.toml").write_text(text)
    return options | {"from_": "mine.toml"}
