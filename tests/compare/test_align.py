"""`diff` pairs the tensors of two sources across prefixes, ties, padding and older names."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import save_model

import streamconv
from tests.support import published
from tests.support.diffs import UP, assert_same, edited, mattering, resaved, saved
from tests.support.megatron_runs import FROM_A_FILE, train
from tests.support.models import VOCAB, LinearGpt2
from tests.support.multimodal import GEMMA4, MODELS, MROPE, QWEN_VISION, TEXT, randomized
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import logits, tensors
from tests.support.plain import document, noted
from tests.support.sources import hf_folder


def test_gpt2_with_or_without_its_prefix_and_masks():
    state = tensors(hf_folder("gpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in state.items()}
    assert_same("hf", edited("hf", weights=bare | {"h.0.attn.bias": torch.ones(1, 1, 16, 16).tril()}))


@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "GemmaForCausalLM"])
def test_a_tied_head_and_a_separate_one(name):
    state = saved(name).state_dict()
    assert_same("a", edited("a", weights=state, tie_word_embeddings=False))
    assert_same("b", "a")
    edited("a", weights=state | {"lm_head.weight": state["lm_head.weight"] + 1}, tie_word_embeddings=False)
    found = streamconv.diff("a", "b")
    assert [name for name, tensor in found.tensors.items() if not tensor.same] == ["lm_head.weight"]


def test_a_padded_vocabulary():
    train(**FROM_A_FILE)
    bare_tokenizer("words/tokenizer.json")
    streamconv.convert("run", "out", tokenizer="words")
    found = streamconv.diff("out", "run")
    assert not found.same
    assert not any(tensor.differing for tensor in found.tensors.values())
    assert noted(found.notes, "names", f"--b-set vocab_size={VOCAB}")
    assert_same("out", "run", b_options={"set": {"vocab_size": VOCAB}})
    assert_same("run", "out", tokenizer="words")


@pytest.mark.parametrize(
    "name",
    ["MixtralForCausalLM", "Qwen3MoeForCausalLM", "Glm4MoeForCausalLM", "LlavaForConditionalGeneration", "Dinov2Model"],
)
def test_a_state_dict_and_the_folder_that_transformers_saves(name):
    state = saved(name).state_dict()
    assert state.keys() != tensors("a").keys()
    torch.save({f"module.{key}": tensor for key, tensor in state.items()}, "b.pt")
    options = {"b_options": {"config": "a/config.json"}}
    assert_same("a", "b.pt", **options)
    key = next(key for key in state if key.endswith(("gate_up_proj", "mlp.up_proj.weight")))
    torch.save(state | {key: state[key].flip(1)}, "b.pt")
    assert not streamconv.diff("a", "b.pt", **options).same


def test_berts_older_names_and_buffers():
    saved("BertForMaskedLM")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for name, t in tensors("a").items()
    }
    assert_same("a", edited("a", weights=old | {"bert.embeddings.position_ids": torch.arange(24)[None]}))


def test_a_folder_that_lacks_a_tensor_is_still_compared():
    state = tensors(hf_folder("llama"))
    del state[UP.format(1)]
    found = streamconv.diff("hf", edited("hf", weights=state))
    assert (found.same, found.only_in_a, found.only_in_b) == (False, [UP.format(1)], [])
    assert found.b.faults == [f"missing: {UP.format(1)}"]
    assert all(tensor.same for tensor in found.tensors.values())


def test_plain_tensors_are_paired_across_a_prefix_and_a_recorded_tie():
    model = LinearGpt2()
    torch.save({f"net.{name}": tensor for name, tensor in model.state_dict().items()}, "a.pt")
    save_model(model, "b.safetensors")
    options = {"from_": "none", "b_options": {"from_": "none"}}
    assert_same("a.pt", "b.safetensors", **options)
    one = torch.ones(2)
    torch.save({"x": one, "y": one, "ema.z": one}, "a.pt")
    torch.save({"x": one, "y": one, "z": one}, "b.pt")
    found = streamconv.diff("a.pt", "b.pt", key=".")
    assert (found.same, found.only_in_a, found.only_in_b) == (False, ["ema.z"], ["z"])


@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_a_bias_of_zeros_is_no_bias(bias):
    state = tensors(hf_folder("qwen2"))
    biases = {f"model.layers.{i}.self_attn.o_proj.bias": torch.full((48,), bias) for i in (0, 1)}
    as_llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True}
    found = streamconv.diff(
        "hf", edited("hf", weights=state | biases, without=["max_window_layers", "layer_types"], **as_llama)
    )
    assert found.same == torch.allclose(logits("hf"), logits("b"), atol=1e-5) == (not bias)
    assert found.only_in_b == (list(biases) if bias else [])


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("BertForMaskedLM", "bert.pooler.dense.weight"),
        ("BertForMaskedLM", "cls.seq_relationship.weight"),
        ("BertModel", "cls.predictions.bias"),
        ("LlamaForCausalLM", "v_head.summary.weight"),
        ("DeepseekV3ForCausalLM", "model.layers.2.input_layernorm.weight"),
    ],
)
def test_what_the_class_does_not_load_is_left_out(name, unused):
    saved(name, "clean")
    edited("clean", "a", weights=tensors("clean") | {unused: torch.ones(32, 32)})
    assert unused not in tensors(resaved("a", "b"))
    for pair in ("ab", "ba"):
        assert noted(assert_same(*pair).notes, "names", unused)
    assert not streamconv.diff("a", "b", from_="none", b_options={"from_": "none"}).same
    found = streamconv.diff("a", edited("a", "c", weights=tensors("clean") | {unused: torch.zeros(32, 32)}))
    assert [key for key, tensor in found.tensors.items() if not tensor.same] == [unused]


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM", "T5ForConditionalGeneration", "Wav2Vec2ForCTC"])
def test_every_tensor_that_the_class_loads_counts(name):
    saved(name)
    state = tensors("a")
    assert set(assert_same("a", edited("a")).tensors) == set(state)
    last = max(state)
    for weights in (state | {last: state[last] + 1}, {key: each for key, each in state.items() if key != last}):
        if weights.keys() == state.keys() or "masked_spec_embed" not in last:
            edited("a", weights=weights)
            assert not (streamconv.diff("a", "b").same or streamconv.diff("b", "a").same)


@pytest.mark.parametrize(("layer", "same"), [(1, False), (2, True)])
def test_the_keys_of_a_layer_that_takes_an_earlier_layers(layer, same):
    shapes = {"k_norm": (8,), "k_proj": (16, 32), "v_proj": (16, 32)}
    config = transformers.Gemma4TextConfig(**GEMMA4)
    randomized(transformers.Gemma4ForCausalLM(config)).save_pretrained("a")
    edited(
        "a",
        weights=tensors("a")
        | {f"model.layers.{layer}.self_attn.{name}.weight": torch.ones(shape) for name, shape in shapes.items()},
    )
    assert (
        streamconv.diff("a", "b").same
        == streamconv.diff("b", "a").same
        == torch.equal(logits("a"), logits("b"))
        == same
    )


def test_a_config_that_names_a_head_that_the_folder_lacks():
    saved("BertModel")
    assert_same("a", edited("a", architectures=["BertForMaskedLM"]))
    assert not streamconv.diff("b", resaved("b", "c")).same  # whose head is random


def test_a_head_counts_where_no_config_names_the_class():
    saved("BertModel", "named")
    for name, value in (("a", 0.0), ("b", 1.0)):
        edited("named", name, tensors("named") | {"own.weight": torch.tensor([value])}, without=["architectures"])
    assert not streamconv.diff("a", "b").same


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("Wav2Vec2ForCTC", "wav2vec2.masked_spec_embed"),
        ("BartForConditionalGeneration", "final_logits_bias"),
        ("VisionEncoderDecoderModel", "encoder.pooler.dense.weight"),
    ],
)
def test_what_loading_makes_where_a_folder_lacks_it(name, lacking):
    saved(name, "whole")
    edited("whole", "a", weights={key: tensor for key, tensor in tensors("whole").items() if key != lacking})
    assert lacking in tensors(resaved("a", "b"))
    assert_same("a", "b")
    assert_same("b", "a")
    assert streamconv.diff("a", "whole").same == (lacking != "final_logits_bias")


@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "GemmaForCausalLM", "T5ForConditionalGeneration"])
def test_a_head_that_differs_although_the_config_ties_it(name):
    state = saved(name).state_dict()
    edited("a", weights=state | {"lm_head.weight": state["lm_head.weight"] + 1})
    for pair in ("ab", "ba"):
        assert [key for key, tensor in streamconv.diff(*pair).tensors.items() if not tensor.same] == ["lm_head.weight"]
    assert_same("b", resaved("b", "c"))
    assert_same("a", edited("a", "d", weights=state))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM"])
def test_a_tie_that_only_one_config_makes_of_two_stored_tensors(name):
    state = saved(name).state_dict()
    edited("a", tie_word_embeddings=True)
    assert mattering(streamconv.diff("a", "b")) == mattering(streamconv.diff("b", "a")) == {"tie_word_embeddings"}
    assert_same("a", "b", ignore_key=["tie_word_embeddings"])
    equal = state | {"lm_head.weight": state["model.embed_tokens.weight"]}
    assert_same(edited("a", "c", weights=equal), edited("b", "d", weights=equal))


def test_a_config_that_unties_a_head_which_the_folder_lacks():
    text, vision, _ = copy.deepcopy(MODELS["gemma3"])
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("a")
    edited("a", tie_word_embeddings=False)
    _, info = transformers.Gemma3ForConditionalGeneration.from_pretrained("b", output_loading_info=True)
    assert info["missing_keys"]
    assert not (streamconv.diff("a", "b").same or streamconv.diff("b", "a").same)


@pytest.mark.parametrize("tied", [False, True])
def test_a_tie_that_only_a_language_models_own_config_makes(tied):
    parts = {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}}
    config = transformers.Qwen3VLConfig(**copy.deepcopy(parts), tie_word_embeddings=False)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained("new")
    text = {key: value for key, value in document("new/config.json")["text_config"].items() if "tie" not in key}
    edited("new", "a", text_config=text | {"tie_word_embeddings": False})
    edited("new", "b", text_config=text | ({"tie_word_embeddings": True} if tied else {}))
    assert streamconv.diff("a", "b").same == streamconv.diff("b", "a").same == (not tied)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((name, "embed_positions.weight") for name in ("PegasusForConditionalGeneration", "MarianModel", "FSMTModel")),
        ("RoFormerForMaskedLM", "embed_positions.weight"),
        ("WhisperModel", "encoder.embed_positions.weight"),
        ("EsmForMaskedLM", "inv_freq"),
    ],
)
def test_a_table_that_only_one_stores_must_be_what_the_other_computes(name, part, dtype):
    model = published.tiny(name)
    model.save_pretrained("whole")
    rest = {key: tensor for key, tensor in tensors("whole").items() if not key.endswith(part)}
    loaded = type(model).from_pretrained(edited("whole", "a", weights=rest, without=["rope_theta"]))
    tables = {key: tensor.to(dtype) for key, tensor in loaded.state_dict().items() if key.endswith(part)}
    edited("a", weights=rest | tables)
    for pair in ("ab", "ba"):
        assert_same(*pair)
    key = min(tables)
    tables[key].view(-1)[-1] *= 0.9
    assert streamconv.diff("a", edited("a", weights=rest | tables)).only_in_b == [key]


@pytest.mark.parametrize("layer", [None, 0, 1])
def test_a_table_that_transformers_4_stored_in_every_layer(layer):
    model = published.tiny("EsmForMaskedLM")
    model.save_pretrained("a")
    state = {key: tensor for key, tensor in tensors("a").items() if "inv_freq" not in key}
    for number in (0, 1):
        table = model.esm.rotary_emb.inv_freq * (2 if number == layer else 1)
        state[f"esm.encoder.layer.{number}.attention.self.rotary_embeddings.inv_freq"] = table
    edited("a", weights=state, without=["rope_theta"])
    assert streamconv.diff("a", "b").same == streamconv.diff("b", "a").same == (layer is None)


def test_a_table_of_an_unknown_formula_is_not_taken_on_trust():
    config = transformers.MiniMaxConfig(**TEXT | {"num_hidden_layers": 2, "num_local_experts": 2, "block_size": 4})
    transformers.MiniMaxForCausalLM(config).save_pretrained("a")
    edited("a", weights={key: tensor for key, tensor in tensors("a").items() if "slope_rate" not in key})
    found = streamconv.diff("a", "b")
    assert (found.same, found.b.faults, len(found.only_in_a)) == (False, [], 1)
    assert_same("a", "b", drop=["*.slope_rate"])


def test_stacks_of_experts_that_loading_transposes():
    text = TEXT | MROPE | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 6}
    parts = {"text_config": text, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}}
    config = transformers.Qwen3VLMoeConfig(**copy.deepcopy(parts))
    randomized(transformers.Qwen3VLMoeForConditionalGeneration(config)).save_pretrained("new")
    state = tensors("new")
    stacks = {key: tensor.mT.contiguous() for key, tensor in state.items() if ".experts." in key}
    resaved(edited("new", "a", weights=state | stacks), "b")
    assert all(tensors("b")[key].shape != stack.shape for key, stack in stacks.items())
    assert_same("a", "b")
    assert_same("b", "a")
    reshaped = {key: state[key].reshape(stack.shape) for key, stack in stacks.items()}
    assert not streamconv.diff(edited("a", "c", weights=state | reshaped), "b").same
