"""Refuse a tokenizer that transformers 5 would load as Qwen's, whatever its files say."""

from collections.abc import Collection

from streamconv.core.names import is_matched
from streamconv.errors import ConfigError
from streamconv.tokenizers.contents import TOKENIZER_JSON, VOCAB_JSON, TokenizerFiles
from streamconv.tokenizers.formats.hf_json import read_word_patterns
from streamconv.tokenizers.tokenizer_config import CLASS, read_declared

# For each model type: the class that AutoTokenizer always uses, and the pre-tokenizer that this class builds.
_FORCED = {"qwen2": ("Qwen2Tokenizer", "qwen2"), "qwen3_5_moe_text": ("Qwen3_5Tokenizer", "qwen35")}


def require_forced_class_agrees(found: TokenizerFiles, model_type: str | None, ignored: Collection[str]) -> None:
    """Raise if AutoTokenizer would give other ids for this model type. `ignored` has the patterns of --ignore-key."""
    if model_type not in _FORCED or found.main is None or is_matched(CLASS, ignored):
        return
    forced, pre_tokenizer = _FORCED[model_type]
    if found.main == TOKENIZER_JSON:
        from streamconv.tokenizers.gguf.pre_tokenizers import with_patterns  # which few conversions need

        own = with_patterns(read_word_patterns(found.files[TOKENIZER_JSON]), ignores_merges=False)
        agrees = own is not None and own.name == pre_tokenizer
    else:
        agrees = found.main == VOCAB_JSON and str(read_declared(found.files).get(CLASS)).startswith(forced)
    if not agrees:
        cause = (
            f"this tokenizer does not split text as {forced} does. AutoTokenizer in transformers 5 uses that class "
            f"for every {model_type} model, so it would give different token ids than in training"
        )
        advice = (
            "PreTrainedTokenizerFast.from_pretrained(DST) gives the right ids. "
            f"If you will load the tokenizer that way, add --ignore-key {CLASS}"
        )
        raise ConfigError(found.origin, cause, advice, arguments=["--ignore-key", CLASS])
