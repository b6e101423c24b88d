"""`Binding`: how stored tensors load into a transformers class."""

import numpy as np
import pytest

from streamconv.core.dtypes import BF16, F16
from streamconv.core.tensors import copy_of
from streamconv.hf.catalogue import RowRange, Slot, bind
from tests.support.class_shapes import (
    BERT,
    EMBEDDING,
    HEAD,
    LLAMA,
    MIXTRAL,
    MLP,
    TIED,
    VOCAB,
    WIDTH,
    llama,
    mixtral,
    published_bert,
    without,
)
from tests.support.trial_ops import normal, stored, written

FUSED, EXPERT = "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.block_sparse_moe.experts.{}.{}.weight"


def test_the_class_is_the_given_one_or_the_configs_or_the_one_that_fits():
    unnamed = {key: value for key, value in LLAMA.items() if key != "architectures"}
    assert bind("LlamaModel", LLAMA, llama()).model_class == "LlamaModel"
    assert bind(None, LLAMA, llama()).model_class == bind(None, unnamed, llama()).model_class == "LlamaForCausalLM"
    assert bind(None, unnamed | {"auto_map": {}}, llama()).model_class is None


def test_an_unknown_class_keeps_the_stored_names_and_has_no_ties():
    binding = bind("Mine", TIED, llama())
    assert (binding.knows_class, set(binding.names), binding.strays, binding.ties) == (False, set(llama()), [], {})
    assert (binding.name_of("norm.weight"), binding.name_of("other.weight")) == ("model.norm.weight", None)
    assert binding.slot(HEAD) == Slot((VOCAB, WIDTH), HEAD)


def test_a_tensor_with_no_place_in_the_class_is_a_stray():
    binding = bind(None, LLAMA, llama() | {"v_head.weight": (1, WIDTH)})
    assert (binding.strays, set(binding.names)) == (["v_head.weight"], set(llama()))
    assert binding.name_of("v_head.weight") is binding.slot("v_head.weight") is None


def test_a_value_is_the_configs_or_its_default():
    binding = bind(None, LLAMA, llama())
    assert (binding.value("hidden_size"), binding.value("attention_bias")) == (WIDTH, False)


def test_ties_follow_the_config():
    tie = {HEAD: EMBEDDING}
    tied, untied = bind(None, TIED, llama()), bind(None, LLAMA, llama())
    assert (tied.ties, tied.stored_ties, tied.ties_under(LLAMA)) == (tie, tie, {})
    assert (untied.ties, untied.stored_ties, untied.ties_under(TIED)) == ({}, {}, tie)
    stored_once = bind(None, TIED, without(llama(), HEAD))
    assert (stored_once.ties, stored_once.stored_ties) == (tie, {})


def test_a_base_models_names_lack_the_prefix():
    bare = {name.removeprefix("model."): shape for name, shape in without(llama(), HEAD).items()}
    binding = bind(None, TIED, bare)
    assert (binding.lacking_prefix, bind(None, TIED, llama()).lacking_prefix) == ("model.", "")
    assert binding.slot(EMBEDDING) == Slot((VOCAB, WIDTH), "embed_tokens.weight")


def test_old_names_are_renamed_and_buffers_are_known():
    binding = bind(None, BERT, published_bert())
    old, new = "bert.embeddings.LayerNorm.gamma", "bert.embeddings.LayerNorm.weight"
    assert (binding.name_of(old), binding.slot(new)) == (new, Slot((WIDTH,), old))
    assert binding.buffers == ["bert.embeddings.position_ids"]


def test_a_fused_tensor_says_which_rows_each_stored_one_holds():
    slot = bind(None, MIXTRAL, mixtral()).slot(FUSED)
    gates = {RowRange(EXPERT.format(e, "w1"), 0, MLP, expert=e) for e in range(4)}
    ups = {RowRange(EXPERT.format(e, "w3"), MLP, 2 * MLP, expert=e) for e in range(4)}
    assert (slot.shape, slot.stored, set(slot.shares)) == ((4, 2 * MLP, WIDTH), None, gates | ups)


@pytest.mark.parametrize("fuses", [True, False])
def test_experts_are_joined_only_for_a_module_that_fuses_them(fuses):
    shapes = {EXPERT.format(e, w): (MLP, WIDTH) for e in range(4) for w in ("w1", "w3")}
    values = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    recipes = {name: copy_of(name, stored(name, array)) for name, array in values.items()}
    loaded = bind(None, MIXTRAL, shapes).into_module(recipes, [FUSED] if fuses else list(shapes))
    joined = np.stack([np.concatenate([values[EXPERT.format(e, w)] for w in ("w1", "w3")]) for e in range(4)])
    expected = {FUSED: joined} if fuses else values
    assert {name: written(recipe, tile=50_000) for name, recipe in loaded.items()} == {
        name: array.tobytes() for name, array in expected.items()
    }


def test_what_stays_in_float32_depends_on_the_dtype():
    names = [f"encoder.block.0.layer.1.DenseReluDense.{module}.weight" for module in ("wi", "wo")]
    binding = bind("T5EncoderModel", {"model_type": "t5"}, dict.fromkeys(names, (8, 8)))
    assert (binding.kept_in_float32(names, F16), binding.kept_in_float32(names, BF16)) == (names[1:], [])
