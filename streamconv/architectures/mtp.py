"""Multi-token prediction layers. They only draft later tokens, so they do not change the model's logits."""

from streamconv.architectures.base import HEAD, Field, Index, LayerList, WeightSpec
from streamconv.architectures.llama import LLAMA

_WIDTH = "hidden_size"
_NORM, _PROJECTION = WeightSpec((_WIDTH,), role="other_norm"), WeightSpec((_WIDTH, (2, _WIDTH)))
COUNT = Field(
    Index, layers=LayerList(lambda count, first: range(first, first + count), lambda numbers, _: len(numbers))
)


def weights_in_layers(count: str) -> dict[str, WeightSpec]:
    """Return what each such layer adds to an ordinary layer's weights, in DeepSeek's form. `count` is their key."""
    weights = {
        "enorm": _NORM,
        "hnorm": _NORM,
        "eh_proj": _PROJECTION,
        "shared_head.norm": _NORM,
        "embed_tokens": LLAMA.weights[LLAMA.embedding]._replace(copy_of=LLAMA.embedding),
        "shared_head.head": LLAMA.weights[HEAD]._replace(copy_of=HEAD),
    }
    return {f"model.layers.{{i}}.{name}.weight": weight._replace(only_in=count) for name, weight in weights.items()}


def shared_weights(count: str) -> dict[str, WeightSpec]:
    """Return the same in Qwen's form, in which all such layers share them."""
    norm = _NORM._replace(minus_one=True)
    weights = {"pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm, "fc": _PROJECTION, "norm": norm}
    return {f"mtp.{name}.weight": weight._replace(when=count) for name, weight in weights.items()}
