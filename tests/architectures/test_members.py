"""The members of Llama's family in Hugging Face's own files. tests/trainers has them in their trainers' terms."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.architectures.base import Field
from streamconv.architectures.llama import LLAMA
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, LayoutError, MismatchError
from streamconv.model.resolve import NoLayoutError
from tests.support.models import HEADS, TOKENS, meta_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import command, document, mentions, noted, raised, refusal, write
from tests.support.sources import PARAMS, hf_folder, hf_model, meta

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "mistral": ("mistral", {"sliding_window": 3}),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 3}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
    "qwen3_moe with a dense layer": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    "qwen3_moe with a window": ("qwen3_moe", EXPERTS | {"use_sliding_window": True, "sliding_window": 3}),
}
MIXTURES = ["mixtral", "qwen3_moe", "qwen3_moe with a dense layer"]


def folder(name):
    return hf_folder(MODELS[name][0], **MODELS[name][1])


def edit(path="hf/config.json", without=(), **changes):
    write(path, {key: value for key, value in (document(path) | changes).items() if key not in without})


@pytest.mark.parametrize("name", MODELS)
def test_a_member_comes_back_from_another_layout_as_itself(name):
    folder(name)
    streamconv.convert("hf", "theirs", to="megatron")
    assert streamconv.convert("theirs", "out").plan.architecture == MODELS[name][0]
    assert_same_bits(tensors(), tensors("hf"))
    assert_logits(logits("hf"))
    streamconv.verify("theirs", "out")


@pytest.mark.parametrize("name", MODELS)
def test_a_live_model_is_loaded_from_another_layout(name):
    folder(name)
    streamconv.convert("hf", "theirs", to="megatron")
    for source in ("hf", "theirs"):
        module = hf_model(MODELS[name][0], **MODELS[name][1])
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.zero_()
            streamconv.load_into(module, source)
            torch.testing.assert_close(module(TOKENS).logits[0], logits("hf"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_is_checked_exactly(name):
    folder(name)
    assert mentions(streamconv.plan("hf").result[0], "shape", "checked")
    edit(num_attention_heads=HEADS * 2, head_dim=None)
    with refusal(MismatchError, "config:", "heads"):
        streamconv.convert("hf", "out")


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("saved_as", ["model.safetensors", "state.pt"])
def test_fused_experts_are_written_one_by_one(name, saved_as):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder(name))
    model.config.save_pretrained("in")
    state = model.state_dict()
    assert any(key.endswith("gate_up_proj") for key in state)
    (torch.save if saved_as == "state.pt" else save_file)(state, f"in/{saved_as}")
    plan = streamconv.convert("in", "out").plan
    assert_same_bits(tensors(), tensors("hf"))
    assert document("out/config.json")["num_local_experts" if name == "mixtral" else "num_experts"] == 3
    assert not noted(plan.notes, "names", "transformers 5")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
def test_so_are_those_under_another_head_or_none(auto, name):
    model = auto.from_pretrained(folder(name))
    model.save_pretrained("apart")
    model.save_pretrained("in", save_original_format=False)
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("apart"))


def test_fused_experts_with_their_last_axes_swapped_are_refused():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder("qwen3_moe"))
    model.config.save_pretrained("in")
    state = {key: t.transpose(1, 2) if t.ndim == 3 else t for key, t in model.state_dict().items()}
    torch.save(state, "in/state.pt")
    with refusal(MismatchError, "down_proj"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.1.*.experts.2.*", ["missing", "model.layers.1.", "experts.2"]),
        ("*.experts.2.*", ["missing", "layers.{0-1}", "experts.2"]),
    ],
)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_missing_expert_is_refused(name, pattern, names):
    folder(name)
    with refusal(MismatchError, *names):
        streamconv.convert("hf", "out", drop=pattern)


@pytest.mark.parametrize(
    ("name", "without", "changes", "names"),
    [
        ("qwen3_moe with a dense layer", ["decoder_sparse_step"], {}, ["missing", "layers.0.mlp.gate"]),
        ("qwen3_moe", [], {"num_experts_per_tok": 4}, ["num_experts_per_tok", "4"]),
        ("qwen3", ["head_dim"], {}, ["head_dim", "128"]),
        ("mistral", ["num_key_value_heads"], {}, ["num_key_value_heads", "8"]),
        ("qwen2", [], {"layer_types": ["sliding_attention"] * 2}, ["layer_types", "use_sliding_window"]),
    ],
)
def test_a_config_that_transformers_would_read_as_another_model_is_refused(name, without, changes, names):
    folder(name)
    edit(without=without, **changes)
    with refusal(MismatchError, *names):
        streamconv.convert("hf", "out")


@pytest.mark.parametrize(
    ("name", "target", "names"),
    [
        ("mistral", "meta", ["sliding_window", "3", "meta"]),
        ("mistral", "llmc", ["sliding_window", "3"]),
        ("mistral", "hf-llama", ["mistral", "hf-llama"]),
        ("qwen2", "meta", ["meta", "q_proj.bias"]),
        ("qwen2", "llama-fused", ["qwen2", "llama-fused"]),
        ("qwen3", "llama-fused", ["head_dim", "16"]),
        ("qwen3_moe with a dense layer", "meta", ["meta", "k_norm"]),
        ("qwen3_moe with a window", "meta", ["sliding_window", "3"]),
        ("mixtral", "torchtitan-qwen3", ["mixtral", "torchtitan-qwen3"]),
    ],
)
def test_a_target_that_cannot_express_the_member_refuses_it(name, target, names):
    folder(name)
    with refusal(LayoutError, *names):
        streamconv.convert("hf", "out", to=target)


def test_a_window_in_some_layers_is_kept_or_refused():
    hf_folder("qwen3", head_dim=8, use_sliding_window=True, sliding_window=3, max_window_layers=1)
    for without in ([], ["layer_types"]):
        edit(without=without)
        streamconv.convert("hf", "out", from_="hf", overwrite=True)
        assert_logits(logits("hf"))
        streamconv.convert("hf", "other", to="megatron", overwrite=True)
        assert streamconv.diff("hf", "other").same
        with refusal(LayoutError, "litgpt", "max_window_layers"):
            streamconv.plan("hf", to="litgpt")


def test_a_published_qwens_window_is_off():
    hf_folder("qwen3", head_dim=8)
    edit(without=["layer_types"], sliding_window=3, max_window_layers=0, use_sliding_window=False)
    streamconv.convert("hf", "titan", to="torchtitan")
    streamconv.convert("titan", "out")
    assert_logits(logits("hf"))


@pytest.mark.parametrize("layout", [None, "hf"])
@pytest.mark.parametrize("others", [{}, {"use_sliding_window": True, "max_window_layers": 1}])
def test_a_window_that_is_set_is_turned_on(layout, others):
    folder("qwen3")
    streamconv.convert("hf", "out", from_=layout, set={"sliding_window": 3} | others)
    edit(without=["layer_types"], **{"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0} | others)
    assert_logits(logits("hf"))


def test_mistrals_default_window_does_not_vanish_into_a_llama():
    folder("mistral")
    edit(without=["sliding_window"])
    with refusal(ConfigError, "sliding_window", "4096"):
        streamconv.convert("hf", "out", from_="hf-llama")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mistral", {"num_attention_heads": HEADS, "sliding_window": 3}),
        ("qwen2", {"num_attention_heads": HEADS}),
        ("qwen3", {}),
        ("qwen3_moe", {"num_experts_per_tok": 2, "norm_topk_prob": True}),
    ],
)
def test_with_no_config_the_tensors_and_the_settings_pick_the_member(name, values):
    folder(name)
    torch.save(tensors("hf"), "state.pt")
    plan = streamconv.convert("state.pt", "out", set=values | {"rms_norm_eps": 1e-6, "rope_theta": 1e4}).plan
    assert plan.architecture == name
    assert_logits(logits("hf"))


def test_what_a_router_does_is_asked_for():
    folder("qwen3_moe")
    torch.save(tensors("hf"), "state.pt")
    with refusal(MissingValuesError, "num_experts_per_tok", "norm_topk_prob"):
        streamconv.convert("state.pt", "out", set={"rms_norm_eps": 1e-6, "rope_theta": 1e4})


@pytest.mark.parametrize("setting", [{"score_func": "sigmoid"}, {"routed_scaling_factor": 2.5}, {"n_group": 4}])
def test_another_kind_of_router_is_refused(setting):
    folder("qwen3_moe")
    streamconv.convert("hf", "titan", to="torchtitan")
    edit("titan/model_args.json", moe_args=document("titan/model_args.json")["moe_args"] | setting)
    with refusal(ConfigError, next(iter(setting))):
        streamconv.convert("titan", "out")


def test_a_config_beside_metas_names_gives_the_window():
    write(meta(meta_state()) / "config.json", {"model_type": "mistral", "sliding_window": 3})
    streamconv.convert("checkpoint", "out")
    assert document("out/config.json")["sliding_window"] == 3


def family_layout(window):
    return write("mine.toml", streamconv.layouts("meta").replace("[config]", f"[config]\nsliding_window = {window}"))


@pytest.mark.parametrize(
    ("rule", "window"), [('"span"', 3), ("{ default = 3 }", 3), ('{ key = "span", default = 3 }', None)]
)
def test_a_users_layout_gives_the_member_back(rule, window):
    hf_folder("mistral", sliding_window=window)
    streamconv.convert("hf", "mine", to=family_layout(rule))
    streamconv.convert("mine", "out")
    assert_logits(logits("hf"))


def test_a_value_of_one_member_picks_it_and_never_vanishes_into_another():
    mine = family_layout('"span"')
    assert streamconv.plan(meta(meta_state()), from_=mine).architecture == "llama"
    assert streamconv.plan(meta(meta_state(), params=PARAMS | {"span": 3}), from_=mine).architecture == "mistral"
    meta(meta_state(), params=PARAMS | {"span": 3, "model_type": "llama"})
    with refusal(ConfigError, "span", "3"):
        streamconv.plan("checkpoint", from_=mine)


@pytest.mark.parametrize(
    ("rule", "params"),
    [
        ("{ default = 3 }", {}),
        ('{ key = "span", default = 3 }', {}),
        ('{ key = "span", within = "attention" }', {"attention": {"span": 3}}),
    ],
)
def test_however_a_layout_gives_a_window_it_is_kept(rule, params):
    streamconv.convert(meta(meta_state(), params=PARAMS | params), "out", from_=family_layout(rule))
    assert document("out/config.json")["sliding_window"] == 3


def test_a_window_that_a_layout_asks_for_is_asked_for():
    source, mine = meta(meta_state()), family_layout('{ key = "span", ask = "see the script" }')
    with refusal(MissingValuesError, "sliding_window", "see the script"):
        streamconv.plan(source, from_=mine)


def test_hugging_faces_key_gives_a_window_to_hugging_faces_names():
    folder("mistral")
    torch.save(tensors("hf"), "state.pt")
    typed = {"num_attention_heads": HEADS, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 3}
    streamconv.convert("state.pt", "out", config=typed)
    assert_logits(logits("hf"))


def test_a_router_that_does_not_rescale_makes_no_mixtral():
    folder("mixtral")
    mine = write("mine.toml", streamconv.layouts("megatron").replace('key = "norm_topk_prob"', 'key = "rescale"'))
    streamconv.convert("hf", "theirs", to=mine)
    assert streamconv.plan("theirs").architecture == "mixtral"
    edit("theirs/args.json", rescale=False)
    with refusal(ConfigError, "rescale", "False"):
        streamconv.plan("theirs")


def test_a_count_of_experts_is_checked_under_either_key():
    folder("qwen3_moe")
    with refusal(MismatchError, "num_experts", "2", "3"):
        streamconv.convert("hf", "out", set={"num_local_experts": 2})


def test_a_class_with_no_model_type_says_what_the_model_is():
    folder("mixtral")
    torch.save(tensors("hf"), "state.pt")
    typed = {key: value for key, value in document("hf/config.json").items() if key != "model_type"}
    streamconv.convert("state.pt", "out", config=typed)
    assert_logits(logits("hf"))
    torch.save(hf_model("gemma", head_dim=8).state_dict(), "gemma.pt")
    typed = {
        "architectures": ["GemmaForCausalLM"],
        "num_attention_heads": HEADS,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }
    with refusal(NoLayoutError, "gemma"):
        streamconv.convert("gemma.pt", "other", config=typed, to="meta")


def test_a_live_llama_is_told_of_the_window():
    report = streamconv.load_into(hf_model("llama"), folder("mistral"))
    assert len(report.notes) == len(noted(report.notes, "config", "sliding_window", 3, "LlamaForCausalLM")) == 1


def test_a_trainer_takes_only_its_own_kind_of_scaling():
    hf_folder("qwen2", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with refusal(LayoutError, "rope_scaling", "megatron"):
        streamconv.convert("hf", "out", to="megatron")


def test_a_qwen_may_lose_its_last_layer():
    folder("qwen2")
    streamconv.convert("hf", "out", drop="model.layers.1.*", set={"num_hidden_layers": 1})
    assert document("out/config.json")["layer_types"] == ["full_attention"]


def test_a_new_value_must_say_what_the_family_does_without_it():
    with raised(ValueError, "cap", "usual"):
        LLAMA.extend("x", "X", decoder=None, fields={"cap": Field(float, computes=True)})


def test_experts_are_folded_as_layers_are():
    hf_folder("qwen3_moe", **EXPERTS | {"num_experts": 12})
    lines = command("inspect", "hf").stdout.splitlines()
    assert (
        sum("layers.{0-1}.mlp.experts.{0-11}." in line for line in lines)
        == sum(".experts." in line for line in lines)
        == 3
    )
