"""Refuse a tokenizer that transformers 5 would load as Qwen's, whatever its files say.

Nothing in a folder avoids that cleanly. It ignores every class name. An empty name fails in transformers 4, and an
`auto_map` fails with trust_remote_code=True unless the folder has code.
"""

from collections.abc import Collection

from streamconv.core.names import is_matched
from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.tokenizers.contents import TOKENIZER_JSON, VOCAB_JSON, TokenizerFiles
from streamconv.tokenizers.formats.hf_json import read_word_patterns
from streamconv.tokenizers.tokenizer_config import CLASS, read_declared

# For each model type: the class that AutoTokenizer always uses, and the pre-tokenizer that this class builds.
_FORCED = {"qwen2": ("Qwen2Tokenizer", "qwen2"), "qwen3_5_moe_text": ("Qwen3_5Tokenizer", "qwen35")}
_AS_LLAMA = (
    "The model is a qwen2 because only Q, K and V have biases. LlamaForCausalLM computes the same, and works with "
    'AutoTokenizer: put {"model_type": "llama", "attention_bias": true} in llama.json, and add --config llama.json. '
)


def check_forced_class(
    found: TokenizerFiles, model_type: str | None, ignored: Collection[str], *, can_be_llama: bool
) -> list[Note]:
    """Raise if AutoTokenizer would give other ids, or return a note if a pattern of --ignore-key accepts that."""
    if model_type not in _FORCED or found.main is None:
        return []
    forced, pre_tokenizer = _FORCED[model_type]
    if found.main == TOKENIZER_JSON:
        from streamconv.tokenizers.gguf.pre_tokenizers import with_patterns  # which few conversions need

        own = with_patterns(read_word_patterns(found.files[TOKENIZER_JSON]), ignores_merges=False)
        agrees = own is not None and own.name == pre_tokenizer
    else:
        agrees = found.main == VOCAB_JSON and str(read_declared(found.files).get(CLASS)).startswith(forced)
    if agrees:
        return []
    effect = f"AutoTokenizer in transformers 5 uses {forced} for every {model_type} model, and gives wrong token ids"
    loading = "load the tokenizer with PreTrainedTokenizerFast.from_pretrained(DST)"
    if is_matched(CLASS, ignored):
        return [Note("tokenizer", f"{effect}, so {loading}.")]
    cause = f"this tokenizer does not split text as Qwen's does. {effect}"
    advice = _AS_LLAMA if can_be_llama and model_type == "qwen2" else ""
    advice += f"To write a {model_type} anyway, add --ignore-key {CLASS}, and {loading}."
    raise ConfigError(found.origin, cause, advice, arguments=["--ignore-key", CLASS])
