"""Which model a trainer's checkpoint holds: towers, a release's config, and checkpoints that fit no architecture."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, LayoutError
from streamconv.model.resolve import NoLayoutError
from tests.support import frontier, megatron, titan
from tests.support.megatron_files import save_torch_dist
from tests.support.megatron_runs import train
from tests.support.models import TOKENS
from tests.support.outputs import tensors
from tests.support.plain import contents, document, refusal, write
from tests.support.titan_frontier import DeepSeek, Qwen35

AUTO_MAP = {"AutoConfig": "configuration.DeepseekV3Config", "AutoModelForCausalLM": "modeling.DeepseekV3ForCausalLM"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
TOWER = {"vision_encoder.pos_embed": torch.ones(4, 8), "vision_encoder.layers.0.attn.wq.weight": torch.ones(8, 8)}


def assert_computes(expected):
    torch.testing.assert_close(frontier.loaded_logits("out"), expected, atol=1e-4, rtol=1e-4)


def save_reference(logits):
    save_file({"ids": TOKENS[0], "logits": logits.contiguous()}, "reference.safetensors")
    return "reference.safetensors"


def multimodal(model_type, text, **outer):
    return {"model_type": model_type, "text_config": text, "vision_config": {"hidden_size": 8}} | outer


def test_a_tower_is_refused_and_text_only_leaves_it_out():
    model = Qwen35()
    titan.save_titan(model.state | TOWER, optimizer=False)
    options = {"config": model.config(), "text_only": True}
    with refusal(LayoutError, "vision_encoder") as caught:
        streamconv.convert("run", "out", config=model.config())
    assert caught.value.arguments == ["--text-only"]
    assert streamconv.plan("run", **options).report.dropped.keys() >= TOWER.keys()
    streamconv.convert("run", "out", **options)
    assert_computes(model.forward())
    streamconv.verify("run", "out", **options)
    assert streamconv.diff("run", "out", **options).same
    assert (
        streamconv.sample("run", reference=save_reference(model.forward()), **options).reference.largest_difference
        < 1e-4
    )


def test_the_steps_of_an_average_all_lose_their_towers():
    model = Qwen35("qwen3_5_text")
    for step, scale in ((1, 0.5), (2, 1.5)):
        state = {name: tensor * scale for name, tensor in model.state.items()}
        titan.save_titan(state | TOWER, step=step, optimizer=False)
    streamconv.convert("run", "out", config=model.config(), text_only=True, average_last=2)
    assert_computes(model.forward())


@pytest.mark.parametrize("from_", [None, "megatron"])
def test_a_tower_with_more_of_the_trainers_names_is_not_taken_for_the_model(from_):
    """Gemma 3's releases also leave every default out of their nested config."""
    text = {"model_type": "gemma3_text", "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 6}
    text |= {"vocab_size": 128, "sliding_window": 4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    settings = text | defaults | {"layer_types": None, "tie_word_embeddings": True}
    model = frontier.tiny(settings.pop("model_type"), **settings)
    model.save_pretrained("hf")
    streamconv.convert("hf", "megatron", to="megatron")
    state = {f"language_model.{name}": tensor for name, tensor in tensors("megatron").items()}
    layer = [name for name in tensors("megatron") if name.startswith("decoder.layers.0.")]
    tower = [f"vision_tower.{name}".replace(".0.", f".{i}.") for name in layer for i in range(9)]
    torch.save(state | {name: torch.ones(2) for name in [*tower, "multi_modal_projector.weight"]}, "run.pt")
    write("base/config.json", multimodal("gemma3", text, eos_token_id=[1, 7]))
    with refusal(LayoutError, "vision_tower", "multi_modal_projector", "--text-only"):
        streamconv.convert("run.pt", "out", config="base", from_=from_)
    answers = {"rotary_interleaved": False, "layernorm_zero_centered_gamma": True}
    streamconv.convert("run.pt", "out", config="base", from_=from_, text_only=True, set=answers)
    assert_computes(frontier.logits_of(model))
    assert document("out/config.json")["eos_token_id"] == [1, 7]


@pytest.mark.parametrize("form", ["deepseek_v3", "kimi_k2", "nested"])
def test_a_releases_folder_describes_a_run_that_has_neither_its_code_nor_its_scales(form):
    model = DeepSeek()
    titan.save_titan(model.state, optimizer=False)
    streamconv.convert("run", "own", config=model.config())
    release = document("own/config.json") | {"model_type": form.replace("nested", "kimi_k2"), "auto_map": AUTO_MAP}
    release |= {"quantization_config": FP8, "num_nextn_predict_layers": 1}
    write("base/config.json", multimodal("kimi_k25", release) if form == "nested" else release)
    write("base/modeling.py", "raise SystemExit")
    streamconv.convert("run", "out", config="base")
    assert_computes(model.forward())
    assert document("out/config.json").keys().isdisjoint(("auto_map", "quantization_config"))
    assert streamconv.diff("run", "out", config=document("base/config.json")).same


def test_a_published_kimi_is_copied_with_its_code_and_runs_as_deepseek():
    model = frontier.tiny("deepseek_v3")
    model.save_pretrained("kimi")
    config = document("kimi/config.json") | {"model_type": "kimi_k2", "auto_map": AUTO_MAP}
    write("kimi/config.json", config)
    for module in ("modeling", "configuration"):
        write(f"kimi/{module}.py", "raise SystemExit")
    streamconv.convert("kimi", "out")
    assert document("out/config.json").items() >= {"model_type": "kimi_k2", "auto_map": AUTO_MAP}.items()
    assert contents("out")["modeling.py"] == contents("kimi")["modeling.py"]
    reference = save_reference(frontier.logits_of(model))
    assert streamconv.sample("kimi", reference=reference).reference.largest_difference < 1e-4

    write("kimi/config.json", config | {"auto_map": {"AutoModelForCausalLM": "modeling.AnotherForCausalLM"}})
    with refusal(ConfigError, "auto_map"):
        streamconv.plan("kimi", to="megatron")


def test_mistrals_own_files_give_their_language_model():
    model = titan.Model("mistral", "mistral")
    projector = {"vision_language_adapter.w_in.weight": torch.ones(2, 2), "pre_mm_projector_norm.weight": torch.ones(2)}
    params = model.params() | {"vision_encoder": {"rope_theta": 1e4, "num_attention_heads": 16}}
    titan.save_consolidated(model.state | TOWER | projector, params)
    with refusal(LayoutError, "vision_encoder"):
        streamconv.convert("run", "out")
    streamconv.convert("run", "out", text_only=True)
    assert_computes(model.forward())


def test_megatrons_tensors_are_plain_only_on_request():
    args = megatron.arguments(normalization="LayerNorm")
    state = {name: tensor for name, tensor in megatron.random_state(args).items() if "linear_qkv" in name}
    save_torch_dist(args, state)
    torch.save(state, "state.pt")
    for source, named in (("run", "normalization"), ("state.pt", "Megatron")):
        with refusal(NoLayoutError, named):
            streamconv.convert(source, "out")
        assert streamconv.inspect(source).architecture is None
        plan = streamconv.plan(source, from_="none")
        assert (plan.kind, plan.architecture) == ("plain tensors", None)


def test_megatrons_tensors_are_not_joined_with_unknown_code():
    train()
    write("base/config.json", {"model_type": "ours", "auto_map": {"AutoModelForCausalLM": "modeling.Ours"}})
    write("base/modeling.py", "")
    with refusal(NoLayoutError, "Megatron", "ours"):
        streamconv.convert("run", "out", config="base")


def test_inspect_does_not_name_an_architecture_that_a_setting_rules_out():
    train(position_embedding_type="none")
    found = streamconv.inspect("run")
    assert found.architecture is None and "position_embedding_type" in found.obstacle
