"""Adapters that the real PEFT writes, with every trained parameter random. The unmerged model is the oracle."""

import copy
import json
import warnings
from pathlib import Path

import peft
import torch


def adapt(model, folder="adapter", saving=None, **settings):
    """Save an adapter for a copy of the model, and return that copy, with the adapter unmerged in it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter), alpha=0.1)
        adapted.save_pretrained(folder, **saving or {})
    return adapted.eval().base_model.model


def set_in_config(folder="adapter", **values):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
