"""The catalogue, against tables of names written out from what each kind of checkpoint holds."""

import random

import pytest

from streamconv.core.dtypes import BF16, F16, F32
from streamconv.hf import catalogue
from tests.support.class_shapes import (
    BERT,
    EMBEDDING,
    GATED,
    HEAD,
    KV,
    LLAMA,
    MIXTRAL,
    MLP,
    TIED,
    VOCAB,
    WIDTH,
    bert_body,
    llama,
    mixtral,
    published_bert,
    under,
    without,
)

either_way = pytest.mark.parametrize("library", [False, True])


def fit(config, shapes, library=False, quantized=False):
    return catalogue.fit(config, shapes, library=library, quantized=quantized)


def faults(found):
    return [*found.missing, *found.unexpected, *found.wrong_shape, *found.conflicts]


def test_the_index():
    assert catalogue.version().startswith("5.")
    assert catalogue.model_type_of("GemmaConfig") == "gemma"
    assert catalogue.model_type_of("TrainingArguments") is None
    assert catalogue.has_model_type("bert")
    assert not catalogue.has_model_type("nanogpt")


@pytest.mark.parametrize("config", [LLAMA | {"architectures": ["InternLM2ForCausalLM"]}, {"model_type": "ours"}, {}])
def test_a_class_that_it_lacks_is_not_validated(config):
    assert fit(config, llama()) is None


@either_way
@pytest.mark.parametrize("prefix", ["", "model.", "net.", "system.policy."])
def test_an_attributes_prefix_is_found(prefix, library):
    found = fit(LLAMA, under(prefix, llama()), library)
    assert not faults(found)
    assert found.prefix == prefix
    assert found.names == {prefix + name: name for name in llama()}


@either_way
def test_a_second_model_beside_the_first_is_refused(library):
    found = fit(LLAMA, under("student.", llama()) | under("teacher.", llama()), library)
    assert len(found.unexpected) == len(llama())


@either_way
@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        (without(llama(), "layers.1.mlp.up_proj"), "model.layers.1.mlp.up_proj.weight"),
        (without(llama(), "layers.1."), "model.layers.1.input_layernorm.weight"),
        (without(llama(), HEAD), HEAD),
        (llama(2), "num_hidden_layers = 3"),
        (llama(4), "num_hidden_layers = 3"),
        (llama() | {EMBEDDING: (VOCAB + 4, WIDTH)}, "vocab_size = 40"),
        (llama(rest=GATED | {"self_attn.q_norm.weight": (8,)}), "model.layers.0.self_attn.q_norm.weight"),
        (llama(rest=GATED | {"pre_feedforward_layernorm.weight": (WIDTH,)}), "pre_feedforward_layernorm"),
        (llama(rest=GATED | {"self_attn.q_proj.bias": (WIDTH,)}), "q_proj.bias"),
        (llama(rest=GATED | {"mlp.up_proj.weight": (MLP // 2, WIDTH)}), "up_proj.weight"),
        (dict.fromkeys(llama(), (0,)), "model.norm.weight"),
        ({name.replace("o_proj", "wo"): shape for name, shape in llama().items()}, "self_attn.wo.weight"),
        ({name.replace("q_proj", "q_proj.base_layer"): shape for name, shape in llama().items()}, "base_layer"),
        ({"transformer.wte.weight": (VOCAB, WIDTH), "transformer.h.0.attn.qkv.weight": (80, WIDTH)}, EMBEDDING),
    ],
)
def test_a_damaged_model_is_refused(shapes, fault, library):
    assert any(fault in line for line in faults(fit(LLAMA, shapes, library)))


def test_the_config_decides_which_tensors_there_are():
    biases = {f"self_attn.{name}_proj.bias": (rows,) for name, rows in zip("qkvo", (WIDTH, KV, KV, WIDTH), strict=True)}
    biased = LLAMA | {"attention_bias": True}
    assert not faults(fit(biased, llama(rest=GATED | biases)))
    assert len(fit(biased, llama()).missing) == 12
    assert (
        "attention_bias = false"
        in fit(LLAMA, llama(rest=GATED | biases)).unexpected["model.layers.0.self_attn.q_proj.bias"]
    )


def test_a_key_that_is_absent_has_its_default():
    config = {key: value for key, value in LLAMA.items() if key != "num_hidden_layers"}
    assert not faults(fit(config, llama(32)))
    assert "num_hidden_layers = 32" in fit(config, llama()).conflicts[0]


@either_way
def test_either_of_two_tied_tensors_is_enough(library):
    for shapes, ties in (
        (llama(), {HEAD: EMBEDDING}),
        (without(llama(), EMBEDDING), {HEAD: EMBEDDING}),
        (without(llama(), HEAD), {}),
    ):
        found = fit(TIED, shapes, library)
        assert not faults(found)
        assert found.ties == ties
    assert list(fit(TIED, without(llama(), HEAD, EMBEDDING), library).missing) == [EMBEDDING]
    assert fit(LLAMA, llama(), library).ties == {}


def test_stale_buffers_leave_a_state_dict_and_stay_in_a_folder():
    shapes = llama(rest=GATED | {"self_attn.rotary_emb.inv_freq": (4,)})
    state, folder = fit(LLAMA, shapes), fit(LLAMA, shapes, library=True)
    assert not faults(state) + faults(folder)
    assert set(state.names) == set(llama())
    assert set(state.dropped) == set(shapes) - set(llama())
    assert set(folder.names) == set(shapes)
    assert not folder.dropped


def test_a_folder_keeps_its_old_names_and_its_other_heads():
    found = fit(BERT, published_bert(), library=True)
    assert not faults(found)
    assert found.names == {name: name for name in published_bert()}
    assert "cls.seq_relationship.weight" in fit(BERT, published_bert()).unexpected


def test_a_folder_may_be_a_base_models_and_may_lack_a_pooler():
    found = fit(BERT, without(bert_body(), "pooler"), library=True)
    assert not faults(found)
    assert found.model_class == "BertModel"
    assert faults(fit(BERT | {"architectures": ["BertModel"]}, without(bert_body(), "pooler")))


def test_a_folder_may_hold_the_layers_that_predict_further_tokens():
    assert not faults(fit(LLAMA | {"num_nextn_predict_layers": 1}, llama(4), library=True))
    assert faults(fit(LLAMA | {"num_nextn_predict_layers": 1}, llama(5), library=True))


@pytest.mark.parametrize(
    ("config", "shapes", "model_class"),
    [
        (LLAMA, under("model.", llama()), "LlamaForCausalLM"),
        (TIED, without(llama(), HEAD), "LlamaForCausalLM"),
        (LLAMA, without(llama(), HEAD) | {"score.weight": (2, WIDTH)}, "LlamaForSequenceClassification"),
        (BERT, bert_body(), "BertModel"),
        (BERT, published_bert(), "BertForPreTraining"),
    ],
)
def test_without_architectures_the_tensors_choose_the_class(config, shapes, model_class):
    found = fit(config | {"architectures": None}, shapes)
    assert not faults(found)
    assert found.model_class == model_class


@either_way
def test_every_expert_is_needed(library):
    assert not faults(fit(MIXTRAL, mixtral(), library))
    gone = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    assert list(fit(MIXTRAL, without(mixtral(), gone), library).missing) == [gone]
    assert faults(fit(MIXTRAL, without(mixtral(), "layers.1.block_sparse_moe.experts.3."), library))
    assert faults(fit(MIXTRAL, without(mixtral(), ".w3."), library))
    assert list(fit(MIXTRAL, mixtral() | {gone: (MLP, 8)}, library).wrong_shape) == [gone]


def test_experts_that_are_fused_keep_their_names_until_they_are_saved():
    fused = {
        "gate.weight": (4, WIDTH),
        "experts.gate_up_proj": (4, 2 * MLP, WIDTH),
        "experts.down_proj": (4, WIDTH, MLP),
    }
    shapes = llama(rest=under("mlp.", fused))
    found = fit(MIXTRAL, shapes)
    assert not faults(found)
    assert found.names == {name: name for name in shapes}
    assert found.saving.piece_count == 3 * 4 * sum(name.endswith("down_proj") for name in shapes)


def test_a_nested_model_type_chooses_the_inner_model():
    decoder = LLAMA | {"architectures": None}
    config = {"model_type": "encoder-decoder", "architectures": ["EncoderDecoderModel"], "encoder": BERT}
    shapes = under("encoder.", bert_body()) | under("decoder.", llama())
    assert not faults(fit(config | {"decoder": decoder}, shapes))
    found = fit(config | {"decoder": decoder | {"model_type": "qwen3"}}, shapes)
    assert "decoder.model.layers.0.self_attn.q_norm.weight" in found.missing
    found = fit(config | {"decoder": decoder | {"num_hidden_layers": 4}}, shapes)
    assert "decoder.num_hidden_layers = 4" in found.conflicts[0]


@pytest.mark.parametrize(
    "leaves",
    [
        ["qweight", "qzeros", "scales", "g_idx", "bias"],
        ["weight_packed", "weight_scale", "weight_shape"],
        ["weight", "weight.absmax", "weight.quant_state.bitsandbytes__nf4"],
        ["weight", "weight_scale_inv"],
    ],
)
@pytest.mark.parametrize(("config", "plain"), [(LLAMA, llama()), (MIXTRAL, mixtral())])
def test_quantized_weights_are_validated_by_their_modules(config, plain, leaves):
    shapes = {}
    for name, shape in plain.items():
        if "layers" in name and len(shape) == 2:
            shapes |= {name.removesuffix("weight") + leaf: (7,) for leaf in leaves}
        else:
            shapes[name] = shape
    found = fit(config, shapes, library=True, quantized=True)
    assert not faults(found)
    assert found.names == {name: name for name in shapes}
    assert faults(fit(config, without(shapes, "layers.1.self_attn.k_proj"), library=True, quantized=True))
    assert faults(fit(config | {"num_hidden_layers": 2}, shapes, library=True, quantized=True))


def test_what_a_cast_leaves_in_float32():
    bias, other = "model.layers.3.mlp.gate.e_score_correction_bias", "model.layers.3.mlp.experts.0.gate_proj.weight"
    assert catalogue.Binding("Glm4MoeForCausalLM", {}, {}).kept_in_float32([bias, other], BF16) == [bias]
    assert catalogue.Binding("Glm4MoeForCausalLM", {}, {}).kept_in_float32([bias, other], F32) == []
    output = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    assert catalogue.Binding("T5Model", {}, {}).kept_in_float32([output, "shared.weight"], F16) == [output]
    assert catalogue.Binding("T5Model", {}, {}).kept_in_float32([output, "shared.weight"], BF16) == []
    assert catalogue.Binding("OurModel", {}, {}).kept_in_float32([bias], BF16) == []


@either_way
@pytest.mark.lengthy
def test_no_value_in_a_config_makes_it_raise(library):
    chance = random.Random(0)
    odd = [None, True, -1, 0, 10**5000, 10**12, 1.5, float("nan"), float("inf"), "", "x", [], [[]], [{}], {}, {"a": []}]
    nested = {"model_type": "llava", "text_config": LLAMA, "vision_config": {}, "id2label": {}, "architectures": None}
    for config in (LLAMA, MIXTRAL, BERT, nested):
        for _ in range(40):
            changed = config | {key: chance.choice(odd) for key in chance.sample(sorted(config), 2)}
            found = fit(changed, mixtral() | {"": (), "model.layers.999999999.mlp": (1,), "a." * 5000: ()}, library)
            assert found is None or faults(found)
