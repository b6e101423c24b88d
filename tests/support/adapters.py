"""Adapters that the real PEFT writes, with every trained parameter random. The unmerged model is the oracle."""

import copy
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.plain import document, write

PREFIX = "base_model.model."


def adapt(model, folder="adapter", saving=None, rows=None, **settings):
    """Save an adapter for a copy of the model, and return that copy, with the adapter unmerged in it.

    `rows` is the size to which the vocabulary is first resized.
    """
    model = copy.deepcopy(model)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter), alpha=0.1)
        adapted.save_pretrained(folder, **saving or {})
    return adapted.eval().base_model.model


def set_in_config(folder="adapter", **values):
    path = f"{folder}/adapter_config.json"
    write(path, document(path) | values)


def write_adapter(tensors, folder="adapter", **config):
    """An adapter made without PEFT. The tensors' names are those after its prefix."""
    write(f"{folder}/adapter_config.json", {"peft_type": "LORA"} | config)
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, f"{folder}/adapter_model.safetensors")


def rewrite_tensors(change, folder="adapter"):
    path = f"{folder}/adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)
