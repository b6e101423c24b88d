"""Check that a config describes its tensors as the Auto classes read it, where the catalogue does not show it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from streamconv.core.views import Shape
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig
from streamconv.hf.quirks import Quirk
from streamconv.support.text import set_flags

_HEADS, _KV_HEADS = "num_attention_heads", "num_key_value_heads"
_HEAD_COUNTS = (_HEADS, "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads")
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_blocks")
NEVER_BY_LAYER = re.compile(
    r"^(architectures$|mtp_|conv_|tdnn_|axial_|time_step_)|token|(image|patch)_size$|_multipliers$|_section$"
)
_BY_LAYER = ("layer_types", "mlp_layer_types")  # transformers loads no config in which these have another length
_OF_ANOTHER_TOWER = re.compile("vision|visual|audio")


class ConfigFault(NamedTuple):
    """What is wrong with a config, and how to fix it."""

    text: str
    advice: str


def auto_class_conflicts(config: HfConfig, model_class: str) -> Iterator[ConfigFault]:
    """The Auto classes go by `model_type`, and fill what the class that it leads to lacks with random weights."""
    model_type, own_type = config.model_type, catalogue.type_of_class(model_class)
    if model_type is None or catalogue.leads_to(model_type, model_class):
        return
    advice = (
        f"If the model is a {model_class}, add --set model_type={own_type}. "
        f"Otherwise name its real class with {set_flags({'architectures': ['CLASS']})}"
    )
    for path, table in config.walk():
        if table.model_type == own_type:
            advice = f"Save the config's {path[:-1]} section as a separate file, and pass that file as --config."
    loaded = "a different model than" if catalogue.has_model_type(model_type) else "nothing instead of"
    yield ConfigFault(
        f"with model_type = {model_type}, transformers' Auto classes would load {loaded} {model_class}", advice
    )


def layer_list_conflicts(config: HfConfig, original: HfConfig, *, is_checked: bool) -> Iterator[ConfigFault]:
    """Lists that lack an entry for each layer: any that had one before --set, and transformers' own if `is_checked`."""
    originals = dict(original.walk())
    for path, table in config.walk():
        count_key = next((key for key in LAYER_COUNTS if type(table.get(key)) is int), None)
        if count_key is None:
            continue
        before = originals.get(path, HfConfig())
        for key, value in table.items():
            is_a_list = isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern"))
            if not is_a_list or len(value) == table[count_key] or NEVER_BY_LAYER.search(key):
                continue
            is_outdated = value == before.get(key) and len(value) == before.get(count_key)
            if is_outdated or (key in _BY_LAYER and is_checked and Quirk.REPEATS_LAYERS not in table.quirks):
                text = f"{path}{key} has {len(value)} entries, but {path}{count_key} = {table[count_key]}"
                flag = set_flags({path + key: "[...]"})
                yield ConfigFault(text, f"Add {flag}, with one entry for each of the model's layers.")


def default_conflicts(config: HfConfig, shapes: Mapping[str, Shape], *, is_its_own: bool) -> Iterator[ConfigFault]:
    """Sizes that the config omits and no shape gives directly, such as a count of heads, whose defaults do not fit.

    transformers saves every key at a config's top. So there, unless the config `is_its_own`, a missing size is taken
    for the default only in a model of the default width.
    """
    for path, table in config.walk():
        omitted, width = table.omitted, table.default("hidden_size")
        for key in (*_HEAD_COUNTS, "image_size", "window_size"):
            if type(default := omitted.get(key)) is not int or type(width) is not int:
                continue
            is_unusual = width != HfConfig(model_type=table.model_type).default("hidden_size")
            must_divide = key in _HEAD_COUNTS and (table | omitted).keys().isdisjoint(("head_dim", "d_kv"))
            if (must_divide and width % max(default, 1)) or (is_unusual and not path and not is_its_own):
                text = (
                    f"the config omits {path}{key}, "
                    f"and transformers' default of {default} may be wrong for a hidden size of {width}"
                )
                yield ConfigFault(text, f"Add --set {path}{key}=N, with the value that the model was trained with.")
        is_of_text = path == "text_config." or (not path and "text_config" not in table)
        if is_of_text and not omitted.keys().isdisjoint((_HEADS, _KV_HEADS)):
            yield from _grouping_conflicts(path, table | omitted, shapes)


def _grouping_conflicts(path: str, values: dict[str, Any], shapes: Mapping[str, Shape]) -> Iterator[ConfigFault]:
    """The values' width, against that of all heads, shows how many heads share each one."""
    heads, widths = values.get(_HEADS), set(_attention_widths(shapes))
    kv_heads, size = values.get(_KV_HEADS) or heads, values.get("head_dim")
    if type(heads) is not int or type(kv_heads) is not int or not widths:
        return
    if not any(
        of_all * kv_heads == of_values * heads and size in (None, of_all / heads) for of_all, of_values in widths
    ):
        of_all, of_values = min(widths)
        text = (
            f"with transformers' defaults, the config has {path}{_HEADS} = {heads} and {path}{_KV_HEADS} = "
            f"{kv_heads}, but the tensors have {of_all} features for all heads and {of_values} for the values"
        )
        yield ConfigFault(
            text,
            f"Add --set {path}{_HEADS}=N --set {path}{_KV_HEADS}=N, with the values that the model was trained with.",
        )


def _attention_widths(shapes: Mapping[str, Shape]) -> Iterator[tuple[int, int]]:
    """For each layer of a language model, the width of all its heads, and that of their values."""
    for name in shapes:
        layer = name.removesuffix("o_proj.weight").removesuffix("dense.weight")
        if layer == name or len(shapes[name]) != 2 or _OF_ANOTHER_TOWER.search(name):
            continue
        of_all = shapes[name][1]
        if values := shapes.get(f"{layer}v_proj.weight"):
            yield of_all, values[0]
        elif fused := shapes.get(f"{layer}qkv_proj.weight"):
            yield of_all, (fused[0] - of_all) // 2
