"""References and tokenizers for `sample`, made without streamconv; its logits; and its advice, applied."""

import re
import string
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import streamconv
from streamconv.core.plans import Budget
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.runner import Runner
from streamconv.inference.runtime.logit_sinks import LogitSink
from streamconv.inference.runtime.network import BoxReader
from streamconv.inference.runtime.scheduler import Scheduler
from streamconv.inference.runtime.thread_pool import BandThreadPool
from streamconv.model.open_source import open_source
from streamconv.options import parse_options
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline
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
        text += "" if count else f"{line}\n"  # in place of a rule that it inherits
    Path("mine.toml").write_text(text)
    return options | {"from_": "mine.toml"}


def loaded(source, **options):
    options = parse_options(options)
    context = TransformContext(options=options, opened=open_source(str(source), options), dequantize="yes")
    return LoadedModel(Pipeline(context), with_tokenizer=False)


class Logits(LogitSink):
    def __init__(self, tokens, vocabulary):
        self.all = np.full((tokens, vocabulary), np.nan, np.float32)

    def logits(self, tokens, words, logits):
        self.all[tokens, words] = logits


def network_logits(network, ids, tokens_in_a_pass=512, tile=1 << 20, workers=1):
    sink = Logits(ids.shape[1], network.vocabulary)
    budget = Budget(limit=0, peak=0, workers=workers, tile=tile, window=tile, mmap=True)
    with closing(BandThreadPool(budget)) as pool:
        runner = Runner(BoxReader(mmap=True), tokens_in_a_pass)
        Scheduler(pool, network).run([runner.read(network, ids[0].numpy(), sink)])
    return torch.from_numpy(sink.all)
