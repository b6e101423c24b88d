"""DeepSeek, GLM, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3 from Megatron, against a forward pass in its own terms."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, MismatchError
from tests.support.frontier import loaded_logits
from tests.support.megatron_frontier import Model
from tests.support.models import under
from tests.support.outputs import tensors
from tests.support.plain import document, noted, refusal, write

GEMMA, GPT = "gemma.gemma3_provider.Gemma3ModelProvider", "gpt.model_config.BridgeGPTModelConfig"
MLA = "mla_provider.MLAModelProvider"
NO_GROUPS = {"moe_router_num_groups": None, "moe_router_group_topk": None}
NO_SHARED_EXPERT = {"moe_shared_expert_intermediate_size": None}
BEFORE_0_14 = {"without": ("rope_type", "original_max_position_embeddings"), "max_position_embeddings": 64}
HYBRID_SPEC = {"spec": ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]}


def hybrid(pattern, **changes):
    return HYBRID_SPEC | {"hybrid_layer_pattern": pattern} | changes


def assert_converts(model, **options):
    """Returns the config that was written."""
    streamconv.convert("run", "out", **options)
    torch.testing.assert_close(loaded_logits("out"), model.logits, atol=1e-4, rtol=1e-4)
    return document("out/config.json")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"mscale": 1.3, "mscale_all_dim": 0.6, "moe_router_pre_softmax": True}),
        ("deepseek_v3", {"mscale": 0.7, "mscale_all_dim": 0.0, "layernorm_zero_centered_gamma": True}),
        ("deepseek_v3", {"mscale": 0.7, "mscale_all_dim": 1.2} | BEFORE_0_14),
        ("deepseek_v3", {"rope_type": "rope", "mscale_all_dim": 0.0, "transformer_impl": "local"}),
        ("deepseek_v3", {"moe_router_topk": 1, "q_lora_rank": None, "rotary_percent": 0.5} | NO_GROUPS),
        ("deepseek_v3", {"moe_router_enable_expert_bias": False, "moe_layer_freq": 1} | NO_SHARED_EXPERT),
        ("deepseek_v3", {"num_experts": None, "rotary_scaling_factor": 1.0}),
        ("deepseek_v3", hybrid("+-+|E+E/+E", mtp_num_layers=1)),
        ("glm4_moe", {"rotary_interleaved": True, "moe_router_num_groups": 8, "moe_router_group_topk": 8}),
        ("glm4_moe", {"position_embedding_type": "yarn", "rotary_scaling_factor": 4.0, "qk_layernorm": False}),
        ("qwen3_next", {"linear_attention_freq": 2, "moe_layer_freq": 2, "moe_router_pre_softmax": True}),
        ("qwen3_next", {"layernorm_zero_centered_gamma": False, "add_qkv_bias": True, "rotary_interleaved": True}),
        ("qwen3_next", hybrid("*EG|E/*E", mtp_num_layers=1, moe_layer_freq=[0, 1, 0, 1])),
        ("qwen3_5_text", {"mtp_num_layers": 3, "mtp_use_repeated_layer": True}),
        ("gpt_oss", {"yarn_correction_range_round_to_int": False, "mscale": 2.0}),
        ("gpt_oss", {"position_embedding_type": "rope", "window_attn_skip_freq": [0, 1, 1]}),
        ("gpt_oss", {"window_size": None}),
        ("gpt_oss", hybrid("*E*E*E", window_attn_skip_freq=3)),
        ("llama", hybrid("*-|*-", use_rope_scaling=True, rotary_base=500000)),
        ("llama", {"position_embedding_type": "yarn", "rotary_scaling_factor": 4.0, "rotary_percent": 0.5}),
    ],
)
def test_the_arguments_give_the_class_and_megatrons_logits(model_type, changes):
    model = Model(model_type, **changes)
    model.save()
    assert assert_converts(model)["model_type"] == model_type


@pytest.mark.parametrize(
    ("provider", "model_type", "changes", "written"),
    [
        (MLA, "deepseek_v3", {}, "deepseek_v3"),
        (GPT, "gpt_oss", {"mscale_all_dim": 0.5}, "gpt_oss"),
        (GEMMA, "gemma3_text", {}, "gemma3_text"),
        (
            "qwen.model_config.Qwen35HybridModelConfig",
            "qwen3_next",
            {"hybrid_layer_pattern": "GE*E"},
            "qwen3_5_moe_text",
        ),
        (
            "qwen_vl.qwen35_vl_provider.Qwen35VLModelProvider",
            "qwen3_5_text",
            {"position_embedding_type": "mrope", "mrope_section": [2, 1, 1]},
            "qwen3_5_text",
        ),
    ],
)
def test_so_do_megatron_bridges_settings(provider, model_type, changes, written):
    model = Model(model_type, **changes)
    model.save(provider)
    assert assert_converts(model)["model_type"] == written


def test_gemmas_window_was_one_longer_in_older_releases():
    model = Model("gemma3_text", window_size=5)
    model.save(GEMMA, window_size=4, async_tensor_model_parallel_allreduce=True)
    assert assert_converts(model)["sliding_window"] == 5


def test_gemmas_pattern_is_asked_for_only_where_releases_differ():
    model = Model("gemma3_text", interleaved_attn_pattern=[1, 2])
    model.save(GEMMA)
    with refusal(ConfigError, "interleaved_attn_pattern") as caught:
        streamconv.convert("run", "out")
    assert caught.value.arguments == ["--set", "layer_types=VALUE"]
    model.save(GEMMA, logit_dtype=None)
    assert_converts(model)


def test_a_spec_that_is_recorded_whole_must_be_of_megatrons_own_modules():
    model, provider = Model("llama", hybrid_layer_pattern="*-"), "hybrid.model_config.BridgeHybridModelConfig"

    def spec(module):
        return {"_target_": "megatron.core.transformer.spec_utils.ModuleSpec", "module": {"_target_": module}}

    model.save(provider, hybrid_stack_spec=spec("mine.Stack"))
    with refusal(ConfigError, "mine.Stack"):
        streamconv.convert("run", "out")
    model.save(provider, hybrid_stack_spec=spec("megatron.core.models.hybrid.hybrid_block.HybridStack"))
    assert_converts(model)


@pytest.mark.parametrize(
    ("model_type", "name", "stored"),
    [
        ("glm4_moe", "model.layers.4.self_attn.o_proj.weight", "1.transformer_layer.self_attention.linear_proj.weight"),
        ("deepseek_v3", "model.layers.4.eh_proj.weight", "1.eh_proj.weight"),
        ("deepseek_v3", "model.layers.3.shared_head.norm.weight", "0.final_layernorm.weight"),
        ("qwen3_next", "mtp.pre_fc_norm_embedding.weight", "0.enorm.weight"),
    ],
)
def test_multi_token_layers_are_kept(model_type, name, stored):
    model = Model(model_type, mtp_num_layers=int(stored[0]) + 1)
    streamconv.convert(model.save(), "out")
    assert torch.equal(tensors()[name], model.state[f"mtp.layers.{stored}"])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"mtp_num_layers": 1}),
        ("qwen3_next", {"mtp_num_layers": 2}),
        ("qwen3_next", hybrid("GE*E/*E*E", mtp_num_layers=1)),
        ("deepseek_v3", hybrid("+-+E/+-", mtp_num_layers=1)),
    ],
)
def test_those_that_the_class_has_no_place_for_can_be_left_out(model_type, changes):
    model = Model(model_type, **changes)
    model.save()
    with refusal(ConfigError, "mtp_num_layers") as caught:
        streamconv.convert("run", "out")
    _, pattern = caught.value.arguments
    assert_converts(model, drop=pattern)


@pytest.mark.parametrize(
    ("model_type", "argument", "value"),
    [
        ("deepseek_v3", "moe_router_score_function", "softmax"),
        ("deepseek_v3", "moe_router_group_topk", 1),
        ("deepseek_v3", "moe_layer_freq", [1, 0, 1]),
        ("deepseek_v3", "moe_shared_expert_gate", True),
        ("deepseek_v3", "moe_shared_expert_intermediate_size", 20),
        ("deepseek_v3", "moe_shared_expert_glu_interleave_size", 4),
        ("deepseek_v3", "moe_router_load_balancing_type", "quantile_balancing"),
        ("deepseek_v3", "rope_type", "rope"),
        ("deepseek_v3", "softmax_scale", 0.5),
        ("deepseek_v3", "layernorm_epsilon", 1e-3),
        ("deepseek_v3", "experimental_attention_variant", "dsa"),
        ("deepseek_v3", "window_size", (3, 0)),
        ("deepseek_v3", "mscale", "large"),
        ("glm4_moe", "activation_func_clamp_value", 7.0),
        ("glm4_moe", "add_bias_linear", True),
        ("glm4_moe", "position_embedding_type", "mrope"),
        ("qwen3_next", "attention_output_gate", False),
        ("qwen3_next", "moe_shared_expert_gate", False),
        ("qwen3_next", "moe_router_topk_scaling_factor", 2.0),
        ("qwen3_next", "experimental_attention_variant", "gdn2"),
        ("qwen3_next", "linear_attention_freq", [1]),
        ("gpt_oss", "glu_linear_offset", 0.0),
        ("gpt_oss", "activation_func_clamp_value", None),
        ("gpt_oss", "softmax_type", "off-by-one"),
        ("gpt_oss", "moe_router_pre_softmax", True),
        ("gpt_oss", "rotary_percent", 0.5),
        ("gpt_oss", "qk_layernorm", True),
        ("gpt_oss", "swiglu", True),
        ("gpt_oss", "enable_gpt_oss", True),
        ("gemma3_text", "softmax_scale", 0.3),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "activation_func", "gelu"),
        ("gemma3_text", "seq_len_interpolation_factor", 2),
        ("llama", "hybrid_layer_pattern", "M-*-*-"),
        ("llama", "hybrid_layer_pattern", "*-+-*-"),
        ("llama", "hybrid_layer_pattern", "*-**--"),
    ],
)
def test_what_the_class_cannot_express_is_refused_by_name(model_type, argument, value):
    model = Model(model_type, position_embedding_type="rope")
    model.save(GEMMA if model.is_gemma else None, **{argument: value})
    with refusal(ConfigError, argument):
        streamconv.plan("run")


def test_hybrid_models_interleaving_is_refused():
    Model("llama", **hybrid("*-", rotary_interleaved=True)).save()
    with refusal(ConfigError, "rotary_interleaved"):
        streamconv.plan("run")


def test_a_norm_before_queries_without_a_latent_is_refused():
    model = Model("deepseek_v3", q_lora_rank=None)
    for layer in range(model.args.num_layers):
        model.parameter(f"decoder.layers.{layer}.self_attention.linear_q_proj.layer_norm_weight", 48)
    model.save()
    with refusal(MismatchError, "linear_q_proj.layer_norm_weight"):
        streamconv.plan("run")


def test_a_selection_bias_that_the_arguments_promise_is_not_made_up():
    model = Model("glm4_moe", moe_router_enable_expert_bias=False)
    model.save(moe_router_enable_expert_bias=True)
    with refusal(MismatchError, "expert_bias"):
        streamconv.plan("run")


def test_an_epsilon_that_the_class_fixes_gets_a_note():
    assert "class" in {note.kind for note in streamconv.plan(Model("deepseek_v3", layernorm_epsilon=1e-5).save()).notes}


def released_config(model_type, **changes):
    """The config of run/, as another model type's or with other values. None leaves a key out."""
    streamconv.convert("run", "reference")
    config = document("reference/config.json") | {"model_type": model_type, "architectures": None} | changes
    return {key: value for key, value in config.items() if value is not None}


def test_a_config_chooses_qwen3_5_unless_the_arguments_rule_it_out():
    model = Model("qwen3_next")
    model.save()
    rope = {"rope_type": "default", "rope_theta": 30000, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    absent = dict.fromkeys(("norm_topk_prob", "mlp_only_layers", "rope_theta", "partial_rotary_factor"))
    config = released_config("qwen3_5_moe_text", rope_parameters=rope, mtp_num_hidden_layers=1, **absent)
    assert assert_converts(model, config=config)["model_type"] == "qwen3_5_moe_text"
    model.save(moe_router_pre_softmax=True)
    with refusal(ConfigError, "norm_topk_prob"):
        streamconv.plan("run", config=config)


def test_a_config_may_spell_yarn_otherwise_but_not_change_it():
    model = Model("deepseek_v3")
    model.save()
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 16, "mscale": 1, "mscale_all_dim": 1}
    config = released_config("deepseek_v3", rope_scaling=yarn, num_nextn_predict_layers=1)
    assert assert_converts(model, config=config)["num_nextn_predict_layers"] == 0
    for key, value in {"rope_scaling": yarn | {"beta_fast": 1}, "n_group": 2, "rope_interleave": False}.items():
        with refusal(ConfigError, key):
            streamconv.plan("run", config=config | {key: value})


@pytest.mark.parametrize(("changes", "scaling"), [({"mscale_all_dim": 0.0}, 40), ({"rotary_scaling_factor": 1.0}, 1)])
def test_entries_of_yarn_that_change_nothing_are_no_disagreement(changes, scaling):
    model = Model("deepseek_v3", **changes)
    model.save()
    yarn = {"type": "yarn", "factor": scaling, "original_max_position_embeddings": 16}
    assert_converts(model, config=released_config("deepseek_v3", rope_scaling=yarn))


@pytest.mark.parametrize(("share", "key"), [(1.0, "scoring_func"), (0.5, "partial_rotary_factor")])
def test_a_config_of_another_family_is_refused_though_the_tensors_fit(share, key):
    Model("llama", qk_layernorm=True, num_experts=4, moe_ffn_hidden_size=12).save()
    routing = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "n_shared_experts": 0, "use_qk_norm": True}
    with refusal(ConfigError, key):
        streamconv.plan("run", config={"model_type": "glm4_moe", "partial_rotary_factor": share} | routing)


def in_hugging_faces_delta_net(stored, key_heads, is_qwen3_5):
    """The tensors of one of Megatron's delta nets, as slime's module has them."""
    q, k, v, z, b, a = (stored[f"in_proj.weight.{name}"] for name in ("query", "key", "value", "z", "beta", "alpha"))

    def by_key_head(*pieces):
        return torch.cat([piece.unflatten(0, (key_heads, -1)) for piece in pieces], 1).flatten(0, 1)

    if is_qwen3_5:
        own = {"in_proj_qkv": torch.cat([q, k, v]), "in_proj_z": z, "in_proj_b": b, "in_proj_a": a}
    else:
        own = {"in_proj_qkvz": by_key_head(q, k, v, z), "in_proj_ba": by_key_head(b, a)}
    own["conv1d"] = torch.cat([stored[f"conv1d.weight.{name}"] for name in ("query", "key", "value")])
    own |= {"norm": stored["out_norm.weight"] + 1, "out_proj": stored["out_proj.weight"]}
    found = {f"linear_attn.{name}.weight": tensor for name, tensor in own.items()}
    found |= {f"linear_attn.{name}": stored[name] for name in ("A_log", "dt_bias")}
    return found | {"input_layernorm.weight": stored["in_proj.layer_norm_weight"]}


@pytest.mark.parametrize(("module", "model_type"), [("qwen3_next", "qwen3_next"), ("qwen3_5", "qwen3_5_moe_text")])
def test_slimes_delta_nets_are_hugging_faces_and_its_arguments_do_not_describe_them(module, model_type):
    model = Model("qwen3_next")
    for layer in (0, 1):
        prefix = f"decoder.layers.{layer}.self_attention."
        stored = {name: model.state.pop(prefix + name) for name in under(prefix, model.state)}
        own = in_hugging_faces_delta_net(stored, key_heads=2, is_qwen3_5=module == "qwen3_5")
        model.state |= {prefix + name: tensor for name, tensor in own.items()}
    defaults = {"experimental_attention_variant": None, "linear_attention_freq": None, "linear_num_key_heads": 16}
    model.save(spec=[f"slime_plugins.models.{module}", f"get_{module}_spec"], use_gated_attention=True, **defaults)
    with refusal(MissingValuesError, "linear_num_key_heads"):
        streamconv.plan("run")
    assert assert_converts(model, set={"linear_num_key_heads": 2})["model_type"] == model_type


def as_singletons(name, tensor):
    """With `singleton_local_shards`, each expert is a tensor of its own, and so is each half of linear_fc1."""
    if found := re.fullmatch(r"(.*\.experts\.experts)\.(linear.*)", name):
        for number, expert in enumerate(tensor):
            yield from as_singletons(f"{found[1]}.{number}.{found[2]}", expert)
    elif name.endswith(("linear_fc1.weight", "linear_fc1.bias")):
        yield from zip((f"{name}_w", f"{name}_v"), tensor.chunk(2), strict=True)
    else:
        yield name, tensor


@pytest.mark.parametrize("model_type", ["glm4_moe", "qwen3_next", "gpt_oss"])
def test_singleton_shards_are_read(model_type):
    model = Model(model_type)
    model.state = dict(pair for name, tensor in model.state.items() for pair in as_singletons(name, tensor))
    model.save()
    assert_converts(model)


def test_what_verl_gave_megatron_outranks_its_hugging_face_config():
    model, actor = Model("deepseek_v3", **NO_GROUPS), Path("verl/global_step_5/actor")
    model.save(MLA)
    config = released_config("deepseek_v3", n_group=4, topk_group=2)
    shutil.copytree("run/iter_0000500", actor / "dist_ckpt", ignore=shutil.ignore_patterns("*.yaml"))
    write(actor / "huggingface/config.json", config)
    not_fields = ("activation_func", "position_embedding_type", "share_embeddings_and_output_weights", "vocab_size")
    write(actor / "transformer_config.json", {k: v for k, v in model.settings().items() if k not in not_fields})
    with refusal(ConfigError, "n_group"):
        streamconv.plan(actor)
    streamconv.convert(actor, "out", set={"n_group": 1, "topk_group": 1})
    torch.testing.assert_close(loaded_logits("out"), model.logits, atol=1e-4, rtol=1e-4)


def test_a_note_says_that_config_chooses_between_qwen3_next_and_qwen3_5():
    Model("qwen3_next").save()
    assert noted(streamconv.convert("run", "out").plan.notes, "config", "Qwen3_5MoeForCausalLM", "--config")
    assert not noted(streamconv.plan("run", config="out").notes, "config", "Qwen3_5MoeForCausalLM")
