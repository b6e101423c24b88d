"""Read Megatron's recorded arguments, and turn them into a config. translation/ has each architecture's keys."""

from collections.abc import Mapping
from typing import Any

from streamconv.core.checkpoint import ConfigSource
from streamconv.formats.distributed.megatron.translation.base import Translation
from streamconv.formats.distributed.megatron.translation.layers import read_layers
from streamconv.formats.distributed.megatron.translation.positions import INTERLEAVED
from streamconv.formats.distributed.megatron.translation.table import architecture_of
from streamconv.formats.distributed.megatron.translation.unsupported import refuse_the_rest, unknown_arguments
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.pickled_configs import saved_settings
from streamconv.options import Options
from streamconv.support import limits

ORIGIN = "`args` in the checkpoint"
NORMS_MINUS_ONE = "layernorm_zero_centered_gamma"
UNTIED = "untie_embeddings_and_output_weights"


def recorded_arguments(state: Any) -> dict[str, Any]:
    """Return the `args` in the dict that Megatron saved. They are empty if another library drove the training."""
    saved = saved_settings({"args": attributes(state).get("args")}).configs
    if not saved or "num_layers" not in saved[0].values:
        return {}
    version = attributes(state).get("checkpoint_version")
    args = saved[0].values
    if args.get("num_experts") == [1]:  # which is a dense model in Megatron-DeepSpeed
        args = args | {"num_experts": None}
    return args | {"checkpoint_version": version if isinstance(version, int | float) else 0}


def as_config(
    args: Mapping[str, Any], origin: str, options: Options, *, is_whole: bool = True, model_type: str | None = None
) -> ConfigSource:
    """Return the config that the arguments describe. Those that it cannot express are listed as unread.

    Unless they are the whole record of the model, only those that are there give values. Without a `model_type`,
    the architecture is the one that they are nearest to.
    """
    translation = Translation(args, options, is_whole=is_whole)
    read_layers(translation)
    architecture = architecture_of(translation, model_type)
    for part in (_of_any_model, *architecture.parts, refuse_the_rest):
        part(translation)
    origins = {key: f"{origin}, {argument}" for key, argument in translation.sources.items() if argument != key}
    return ConfigSource(
        origin,
        {"model_type": architecture.model_type} | translation.values | {"args": unknown_arguments(translation)},
        origins | dict.fromkeys(translation.assumed, "Megatron's default"),
        assumed=frozenset(translation.assumed),
        unread=translation.refused,
        answers=translation.answers,
        binding=True,
        appended_tokens=_appended_tokens(args),
        notes=tuple(translation.notes),
    )


def _of_any_model(translation: Translation) -> None:
    """Where a key has two arguments, the second is its spelling from 0.16 on."""
    translation.copy(rms_norm_eps="norm_epsilon")
    translation.copy(
        rms_norm_eps="layernorm_epsilon",
        hidden_size="hidden_size",
        num_attention_heads="num_attention_heads",
        max_position_embeddings="max_position_embeddings",
        rotary_interleaved=INTERLEAVED,
    )
    translation.assume("rms_norm_eps", 1e-5)
    translation.assume(INTERLEAVED, False)
    is_minus_one = [translation.take(argument) for argument in ("apply_layernorm_1p", NORMS_MINUS_ONE)]
    translation.state(NORMS_MINUS_ONE, any(is_minus_one), NORMS_MINUS_ONE)
    translation.state("tie_word_embeddings", not translation.take(UNTIED), UNTIED)
    if size := _true_vocabulary(translation.args):
        translation.state("vocab_size", size, "vocab_size")


def _true_vocabulary(args: Mapping[str, Any]) -> int | None:
    """The size without padding, if the arguments tell it. A tokenizer that is read from a file ignores vocab_size."""
    size, tokenizer = args.get("vocab_size"), args.get("tokenizer_type")
    if not isinstance(size, int) or args.get("vocab_extra_ids"):
        return None
    if tokenizer == "NullTokenizer" and "null_tokenizer_eod_id" not in args:
        # Up to 0.17 its end-of-document id came after the others. A script may have had no room for that.
        padded = args.get("padded_vocab_size")
        return size if padded == size else size + 1
    return size if tokenizer in (None, "NullTokenizer", "TikTokenizer") else None


def _appended_tokens(args: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the older SentencePieceTokenizer. The newer one appends none, and is known by its arguments."""
    has_the_newer = "tokenizer_metadata" in args or "tokenizer_sentencepiece_legacy" in args
    if args.get("tokenizer_type") != "SentencePieceTokenizer" or not args.get("legacy_tokenizer", not has_the_newer):
        return ()
    extra = args.get("vocab_extra_ids")
    sentinels = range(min(extra, limits.TENSORS) if isinstance(extra, int) else 0)
    return "<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>", "<BOS>", "<EOS>", *(f"<extra_id_{n}>" for n in sentinels)
