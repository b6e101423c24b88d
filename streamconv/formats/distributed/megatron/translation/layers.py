"""What each layer is made of: by GPTModel's frequencies, or by HybridModel's pattern of half layers."""

import re
from collections.abc import Callable
from functools import partial

from streamconv.formats.distributed.megatron.translation.base import Layer, Part, Translation
from streamconv.support import limits

MTP, REPEATED_MTP = "mtp_num_layers", "mtp_use_repeated_layer"
_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")  # from 0.17, and before
_DELTA_NET, _ATTENTION, _LATENT_ATTENTION, _EXPERTS = "G*+E"
_PAIRS = re.compile(r"([G*+][-E])+")
_STAGE_SEPARATOR, _MTP_SEPARATOR = "|", "/"
_DELTA_NET_VARIANTS = ("gdn", "gated_delta_net")
_HYBRID_SPECS = [
    [f"megatron.core.models.{name}.{name}_layer_specs", f"{name}{use}_stack_spec"]
    for name in ("hybrid", "mamba")
    for use in ("", "_inference")
]
_WITHOUT_MTP = ("--drop", "*mtp.*")


def pattern_argument(translation: Translation) -> str | None:
    """Return the argument that has the pattern, if the model is a HybridModel."""
    return next((argument for argument in _PATTERNS if translation.args.get(argument)), None)


def read_layers(translation: Translation) -> None:
    """Work out the layers and the multi-token prediction layers, by which an architecture is then chosen."""
    translation.require("experimental_attention_variant", None, *_DELTA_NET_VARIANTS)
    if argument := pattern_argument(translation):
        _read_pattern(translation, argument)
    else:
        _read_frequencies(translation)
    if translation.take(REPEATED_MTP):  # every depth runs the first one's weights
        del translation.mtp_layers[1:]


def _read_frequencies(translation: Translation) -> None:
    translation.copy(num_hidden_layers="num_layers")
    count = _count(translation, "num_layers")
    linear = experts = [False] * count
    if translation.take("experimental_attention_variant") in _DELTA_NET_VARIANTS:
        linear = _flags(translation, "linear_attention_freq", count, _all_but_each_last)
    if translation.take("num_experts"):
        experts = _flags(translation, "moe_layer_freq", count, lambda layer, period: layer % period == 0)
    translation.layers = list(map(Layer, linear, experts, _sliding(translation, count)))
    translation.mtp_layers = translation.layers[-1:] * _count(translation, MTP)


def _read_pattern(translation: Translation, argument: str) -> None:
    """`GE*E|GE*E/*E` has two pipeline stages of two layers each, and one multi-token prediction layer."""
    translation.ignore(*_PATTERNS, "is_hybrid_model", "hybrid_attention_ratio", "hybrid_mlp_ratio", "num_layers")
    translation.ignore("linear_attention_freq", "moe_layer_freq")
    if translation.args.get("spec") in _HYBRID_SPECS:
        translation.ignore("spec")
    main, *depths = str(translation.args[argument]).replace(_STAGE_SEPARATOR, "").split(_MTP_SEPARATOR)
    depths = list(filter(None, depths))
    if not depths and (older := translation.take("mtp_hybrid_override_pattern")):
        depths = [str(older)] * _count(translation, MTP)
    if len(main) > 2 * limits.LAYERS or not _PAIRS.fullmatch(main):
        translation.refuse(
            argument, "each layer must be attention or a delta net (*, + or G), and then an MLP (- or E)"
        )
        return
    if (_ATTENTION if translation.args.get("multi_latent_attention") else _LATENT_ATTENTION) in main:
        translation.refuse(argument, "no supported architecture has both latent and ordinary attention")

    def layer(pair: str, slides: bool = False) -> Layer:
        return Layer(pair[0] == _DELTA_NET, pair[-1] == _EXPERTS, slides)

    sliding = _sliding(translation, len(main))  # which counts the halves too
    translation.layers = [layer(main[half : half + 2], sliding[half]) for half in range(0, len(main), 2)]
    translation.mtp_layers = [layer(depth) for depth in depths[: limits.LAYERS]]
    translation.state("num_hidden_layers", len(translation.layers), argument)
    if not all(len(depth) == 2 and _PAIRS.fullmatch(depth) for depth in depths):
        _refuse_mtp(
            translation, f"each multi-token prediction layer in {argument} must be attention followed by an MLP"
        )


def _count(translation: Translation, argument: str) -> int:
    return min(int(translation.number(argument, 0)), limits.LAYERS)


def _all_but_each_last(layer: int, period: int) -> bool:
    return (layer + 1) % period != 0


def _sliding(translation: Translation, count: int) -> list[bool]:
    if translation.args.get("window_size") in (None, [-1, 0]):
        return [False] * count
    return _flags(translation, "window_attn_skip_freq", count, _all_but_each_last)


def _flags(translation: Translation, argument: str, count: int, rule: Callable[[int, int], bool]) -> list[bool]:
    """A flag for each layer, from a list of them or from a period. If there is neither, every layer has it."""
    match translation.take(argument):
        case int(period) if period > 0:
            return [rule(layer, period) for layer in range(count)]
        case list(flags) if len(flags) >= count:
            return [bool(flag) for flag in flags[:count]]
        case None:
            pass
        case _:
            translation.refuse(argument, "it must be an interval, or a list with one entry for each layer")
    return [True] * count


def layers_argument(translation: Translation, frequency: str) -> str:
    """Return the argument that places some kind of layer: this one of GPTModel's, or else HybridModel's pattern."""
    return pattern_argument(translation) or frequency


def without_mtp(translation: Translation) -> None:
    """The part of a class that has no place for multi-token prediction layers."""
    if translation.mtp_layers:
        _refuse_mtp(translation, "the transformers class has no multi-token prediction layers")


def mtp_layers(key: str, most: int = limits.LAYERS) -> Part:
    """Return the part that counts the multi-token prediction layers under `key`."""
    return partial(_mtp_layers, key, most)


def _mtp_layers(key: str, most: int, translation: Translation) -> None:
    layers, has_experts = translation.mtp_layers, translation.has_experts
    if len(layers) > most:
        _refuse_mtp(translation, f"the transformers class can store at most {most} of these layers")
    elif any(layer.is_linear or layer.has_experts != has_experts for layer in layers):
        _refuse_mtp(
            translation,
            "in the transformers class these layers have full attention, and have experts if the model does",
        )
    translation.state(key, len(layers), MTP)


def _refuse_mtp(translation: Translation, but: str) -> None:
    """With --drop, whatever is left of them is refused by its tensors."""
    if not translation.options.drop:
        translation.refuse(
            MTP, f"{but}. Multi-token prediction layers do not change the logits, so you can drop them", _WITHOUT_MTP
        )
