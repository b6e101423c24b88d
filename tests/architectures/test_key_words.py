"""Which config keys may change what a model computes, judged by their words."""

import pytest

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.key_words import classify_key


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("use_cache", "bookkeeping"),
        ("text_config.torch_dtype", "bookkeeping"),
        ("output_router_logits", "bookkeeping"),  # although `logits` is a word of arithmetic
        ("optimizer.eps", "training"),
        ("loss_scale", "training"),
        ("ropeTheta", "arithmetic"),
        ("final_logit_softcapping", "arithmetic"),
        ("ffn_dim_multiplier", "other"),  # the shapes show it
        ("n_layer", "other"),
    ],
)
def test_a_key_is_classified_by_its_words(key, kind):
    assert classify_key(key) == kind


def test_a_dropout_that_is_a_switch_is_not_bookkeeping():
    assert classify_key("token_dropout", 0.1, 0.0) == "bookkeeping"
    assert classify_key("token_dropout", True, False) != "bookkeeping"


@pytest.mark.parametrize(
    ("key", "value", "agreeing"),
    [
        ("norm_type", "RMSNorm", {"llama", "qwen3"}),
        ("pos_emb", "learned", {"gpt2"}),
        ("qk_norm", True, {"qwen3"}),
        ("qk_norm", False, {"gpt2", "llama"}),
        ("embedding_multiplier", "1.0", {"gpt2", "llama", "qwen3"}),
        ("attention_multiplier", 1.0, set()),
    ],
)
def test_a_setting_is_judged_by_each_architectures_traits(key, value, agreeing):
    names = ("gpt2", "llama", "qwen3")
    assert {name for name in names if not ARCHITECTURES[name].traits.contradicted_by(key, value)} == agreeing
