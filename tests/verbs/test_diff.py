"""`diff`: which sources are the same model, and what it says of those that are not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file, save_model

import streamconv
from tests.engine.test_casts import fp8_folder
from tests.engine.test_distance import assert_figures, small_tiles  # noqa: F401
from tests.planning.test_folders import tiny_pipeline
from tests.support import classes
from tests.support.models import HEADS, VOCAB, LinearGpt2, meta_state, nanogpt_state
from tests.support.outputs import logits, tensors
from tests.support.plain import command, document, refused, write
from tests.support.servers import FileServer
from tests.support.sources import bare_tokenizer, hf_folder, hf_model, llmc_gpt2, meta
from tests.trainers.test_megatron import FROM_A_FILE, train

UP = "model.layers.{}.mlp.up_proj.weight"


def edited(folder, name="b", weights=None, without=(), file="config.json", **values):
    """A copy of the folder with other weights or config values."""
    shutil.copytree(folder, name, dirs_exist_ok=True)
    config = document(f"{folder}/{file}") | values
    write(f"{name}/{file}", {key: value for key, value in config.items() if key not in without})
    if weights is not None:
        save_file({key: t.clone() for key, t in weights.items()}, f"{name}/model.safetensors", {"format": "pt"})
    return name


def saved(name, folder="a"):
    model = classes.tiny(name)
    model.save_pretrained(folder)
    return model


def mattering(found):
    return {key for key, change in found.config.items() if change.matters}


def assert_same(a, b, **options):
    found = streamconv.diff(a, b, **options)
    assert found.same, found
    assert found.tensors
    return found


@pytest.mark.parametrize("layout", ["meta", "llama-fused", "megatron", "llmc"])
def test_a_model_is_the_same_in_every_layout(layout, small_tiles):  # noqa: F811
    hf_folder("llama", rms_norm_eps=1e-6 if layout == "llama-fused" else 1e-5)
    streamconv.convert("hf", "out", to=layout)
    assert assert_same("hf", "out").tensors.keys() == tensors("hf").keys()
    assert_same("out", "hf")


def test_figures_are_under_hugging_faces_names():
    state = meta_state()
    meta(state, 2, folder="a")
    changed = state | {"layers.1.feed_forward.w3.weight": state["layers.1.feed_forward.w3.weight"] + 0.25}
    meta(changed, folder="b")
    found = streamconv.diff("a", "b")
    assert [name for name, tensor in found.tensors.items() if not tensor.same] == [UP.format(1)]
    assert_figures(found.tensors[UP.format(1)], *(each["layers.1.feed_forward.w3.weight"] for each in (state, changed)))


def test_the_command_folds_layers_and_exits_by_the_verdict():
    state = tensors(hf_folder("llama"))
    assert command("diff", "hf", "hf", "-q").returncode == 0
    edited("hf", weights=state | {UP.format(i): state[UP.format(i)] * (2 + i) for i in (0, 1)}, rms_norm_eps=0.1)
    done = command("diff", "hf", "b")
    assert (done.returncode, done.stderr) == (1, "")
    largest = max(state[UP.format(i)].abs().max() * (1 + i) for i in (0, 1))
    assert f"{UP.format('{0-1}')}: largest {largest:.3g}, relative 2, 7,680 of 7,680 differ" in done.stdout
    assert "rms_norm_eps: 1e-06 in A, 0.1 in B" in done.stdout
    assert f"{UP.format(0)}: largest" in command("diff", "hf", "b", "-v").stdout
    done = command("diff", "hf", "b", "--json", "--b-set", "rms_norm_eps=1e-6", "--set", "hidden_act=gelu")
    data = json.loads(done.stdout)
    assert (done.returncode, data["same"]) == (1, False)
    assert data["config"] == {"hidden_act": {"a": "gelu", "b": "silu", "matters": True}}
    assert data["tensors"][UP.format(0)]["relative"] == pytest.approx(1)


def test_each_side_has_its_own_options():
    train(step=100)
    train(step=200)
    assert not streamconv.diff("run", "run", step=100).same
    assert_same("run", "run", step=100, b_options={"step": 100})
    with refused("300.*--b-"):
        streamconv.diff("run", "run", b_options={"step": 300})
    for options in ({"to": "llmc"}, {"b_options": {"max_memory": "1GB"}}, {"b_options": "step"}):
        with refused("", streamconv.UsageError):
            streamconv.diff("run", "run", **options)
    with refused("minimum", streamconv.ResourceError):
        streamconv.diff("run", "run", max_memory="20MiB")


def test_a_cast_is_the_same_only_when_it_is_asked_for():
    streamconv.convert(hf_folder("qwen2"), "out", dtype="bf16")
    assert streamconv.diff("hf", "out").verdict == "Not the same model: B is A rounded to bfloat16."
    assert_same("hf", "out", dtype="bf16")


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
    assert f"--b-set vocab_size={VOCAB}" in found.notes[-1]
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


def test_plain_tensors_meet_across_a_prefix_and_a_recorded_tie():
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


def test_tensors_without_a_config_are_not_shown_to_be_the_model():
    torch.save(saved("GemmaForCausalLM").state_dict(), "b.pt")
    found = streamconv.diff("a", "b.pt")
    assert not found.same
    assert "tensors are the same" in found.verdict and "--b-config" in found.verdict
    assert_same("a", "b.pt", tensors_only=True)


def test_a_head_count_that_only_one_side_gives():
    model = LinearGpt2()
    torch.save(model.state_dict(), "a.pt")
    llmc_gpt2("b.bin", nanogpt_state(model))
    assert mattering(streamconv.diff("a.pt", "b.bin")) == {"n_head"}
    assert_same("a.pt", "b.bin", set={"n_head": HEADS})


def test_a_trainers_config_counts_where_both_have_it():
    weights = {"w": torch.ones(2)}
    for name, config in {"a": {"heads": 2, "lr": 1}, "b": {"heads": 2, "lr": 2}, "c": {"heads": 4}}.items():
        torch.save({"model": weights, "config": config}, f"{name}.pt")
    save_file(weights, "d.safetensors")
    assert [streamconv.diff("a.pt", other).same for other in ("b.pt", "c.pt", "d.safetensors")] == [True, False, True]
    with refused("nothing to describe"):
        streamconv.diff("a.pt", "c.pt", set={"heads": 4})


ROPE = {"without": ["rope_parameters"]}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GraniteForCausalLM"])
@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"transformers_version": "4.40.0", "_name_or_path": "x", "use_cache": False, "attention_dropout": 0.5}, set()),
        ({"torch_dtype": "float32", "eos_token_id": [2, 3], "without": ["dtype", "mlp_bias"]}, set()),
        ({"rope_theta": 10000, "rope_scaling": None, "hidden_act": "swish", **ROPE}, set()),
        ({"rope_theta": 10001, **ROPE}, {"rope_theta"}),
        ({"rms_norm_eps": 0.01}, {"rms_norm_eps"}),
        ({"hidden_act": "gelu"}, {"hidden_act"}),
        (
            {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}, **ROPE},
            {"rope_scaling.rope_type", "rope_scaling.factor"},
        ),
    ],
)
def test_a_config_value_matters_exactly_when_the_logits_change(name, changes, keys):
    saved(name)
    found = streamconv.diff("a", edited("a", **changes))
    assert mattering(found) - {"rope_scaling"} == keys
    assert found.same == (not keys) == torch.equal(logits("a"), logits("b"))
    assert_same("a", "b", ignore_key=[key.partition(".")[0] for key in keys])
    assert_same("a", "b", tensors_only=True)


@pytest.mark.parametrize(
    ("old", "keys"),
    [
        ({"rotary_emb_base": 10000, "rotary_pct": 0.5}, set()),
        ({"rotary_emb_base": 10000, "rope_theta": 10000, "rotary_pct": 0.5, "partial_rotary_factor": 0.5}, set()),
        ({"rotary_emb_base": 500, "rope_theta": 10000, "rotary_pct": 0.5}, {"rope_theta"}),
        ({"rotary_emb_base": 10000, "rotary_pct": 1.0}, {"partial_rotary_factor"}),
    ],
)
def test_gpt_neoxs_own_names_for_ropes_settings(old, keys):
    saved("GPTNeoXForCausalLM", "saved")
    edited("saved", "a", rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5})
    assert mattering(streamconv.diff("a", edited("a", **old, **ROPE))) == keys
    assert torch.equal(logits("a"), logits("b")) == (not keys)


@pytest.mark.parametrize(("local", "factor", "same"), [(1e4, 8.0, True), (10, 8.0, False), (1e4, 2.0, False)])
def test_gemmas_classic_keys_and_its_table_for_each_type_of_layer(local, factor, same):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    tables = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    saved("Gemma3ForCausalLM", "saved")
    edited("saved", "a", rope_parameters=tables, layer_types=list(tables))
    scaling = {"rope_type": "linear", "factor": factor}
    edited("a", rope_theta=1e6, rope_local_base_freq=local, rope_scaling=scaling, **ROPE)
    assert streamconv.diff("a", "b").same == torch.equal(logits("a"), logits("b")) == same


def test_a_key_that_the_architecture_lacks_matters_by_its_words():
    hf_folder("llama")
    assert mattering(streamconv.diff("hf", edited("hf", logit_scale=2, my_note="x"))) == {"logit_scale"}


@pytest.mark.parametrize(
    ("key", "values", "context"),
    [
        ("token_dropout", (True, False), {}),
        ("_remove_final_layer_norm", (True, False), {}),
        ("pretraining_tp", (1, 2), {"slow_but_exact": True}),
    ],
)
def test_keys_that_only_look_like_bookkeeping(key, values, context):
    """ESM's, OPT's and BLOOM's."""
    saved("GraniteForCausalLM")
    folders = [edited("a", name, **context, **{key: value}) for name, value in zip("bc", values, strict=True)]
    assert mattering(streamconv.diff(*folders)) == {key}


def test_null_may_turn_off_what_an_absent_key_leaves_on():
    saved("Gemma2ForCausalLM")
    key = "final_logit_softcapping"
    assert mattering(streamconv.diff(edited("a", "b", without=[key]), edited("a", "c", **{key: None}))) == {key}


def test_an_absent_key_has_its_classs_default():
    saved("BartForConditionalGeneration")
    assert_same("a", edited("a", without=["activation_function", "scale_embedding"], num_hidden_layers=2))
    edited("a", "c", activation_function="relu")
    found = streamconv.diff("b", "c")
    assert (found.same, mattering(found)) == (False, {"activation_function"})


def test_the_contexts_length_matters_only_where_rope_reads_it():
    hf_folder("llama")
    assert_same("hf", edited("hf", max_position_embeddings=8))
    hf_folder("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert not streamconv.diff("hf", edited("hf", max_position_embeddings=8)).same


def test_relatives_are_the_same_if_they_compute_the_same():
    hf_folder("llama")
    as_mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    assert_same("hf", edited("hf", sliding_window=None, **as_mistral))
    assert mattering(streamconv.diff("hf", edited("hf", **as_mistral))) == {"sliding_window"}
    assert not streamconv.diff("hf", edited("hf", model_type="granite", architectures=["GraniteForCausalLM"])).same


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


def test_a_models_own_code_is_compared():
    hf_folder("llama", auto_map={"AutoModelForCausalLM": "mine.Model"})
    write("hf/mine.py", "SCALE = 1")
    assert_same("hf", edited("hf"))
    write("b/mine.py", "SCALE = 2")
    assert mattering(streamconv.diff("hf", "b")) == {"mine.py:sha256"}


def test_an_adapter_in_its_bases_folder_is_part_of_the_model():
    hf_folder("llama")
    write("hf/adapter_config.json", {"peft_type": "LORA", "r": 1})
    save_file({"x.lora_A.weight": torch.ones(1, 2)}, "hf/adapter_model.safetensors")
    assert_same("hf", edited("hf"))
    save_file({"x.lora_A.weight": torch.zeros(1, 2)}, "b/adapter_model.safetensors")
    assert mattering(streamconv.diff("hf", "b")) == {"adapter_model.safetensors:sha256"}


def test_a_credential_is_neither_compared_nor_shown():
    saved("GemmaForCausalLM")
    assert assert_same("a", edited("a", hub_token="dummy-value")).config == {}


def test_a_pipeline_with_its_scheduler():
    pipeline = tiny_pipeline()
    pipeline.save_pretrained("a")
    pipeline.save_pretrained("b", safe_serialization=False)
    assert_same("a", "b")
    scheduler = "scheduler/scheduler_config.json"
    assert mattering(streamconv.diff("a", edited("a", "c", file=scheduler, beta_end=0.5))) == {f"{scheduler}:beta_end"}
    assert_same("a", "c", set={f"{scheduler}:beta_end": 0.5})
    edited("a", "d", file="unet/config.json", norm_eps=0.5)
    assert mattering(streamconv.diff("a", "d")) == {"unet/config.json:norm_eps"}
    pipeline.unet.conv_in.bias.data += 1
    pipeline.save_pretrained("e")
    assert [name for name, tensor in streamconv.diff("a", "e").tensors.items() if not tensor.same] == [
        "unet/conv_in.bias"
    ]


def test_adapters():
    import peft

    targets = ["q_proj", "v_proj"]
    model = peft.get_peft_model(hf_model("llama"), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    model.save_pretrained("a")
    file = "adapter_config.json"
    backwards = document(f"a/{file}")["target_modules"][::-1]
    assert_same("a", edited("a", file=file, target_modules=backwards, without=["use_rslora"]))
    assert mattering(streamconv.diff("a", edited("a", file=file, lora_alpha=1))) == {f"{file}:lora_alpha"}
    hf_model("llama").save_pretrained("base")
    base = type(model.get_base_model()).from_pretrained("base")
    streamconv.convert("base", "merged", lora="a")
    assert_same("merged", "base", b_options={"lora": "a"})
    found = streamconv.diff("base", "merged")
    merged = peft.PeftModel.from_pretrained(base, "a").merge_and_unload().state_dict()
    changed = {name for name, tensor in tensors("base").items() if not torch.equal(tensor, merged[name])}
    assert {name for name, tensor in found.tensors.items() if not tensor.same} == changed


def test_quantized_and_dequantized():
    weights = {"x.weight": fp8_folder(), "norm": torch.ones(3)}
    write("b/config.json", {"model_type": "deepseek_v3"})
    save_file(weights, "b/model.safetensors")
    assert "quantized (fp8)" in assert_same("in", "b").notes[0]
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, "b/model.safetensors")
    assert streamconv.diff("in", "b").rounded == ("B", "bfloat16")


def test_two_quantized_models_differ_in_their_activations_scales():
    fp8_folder()
    state = tensors("in")
    for name, scale in (("a", 1.0), ("b", 2.0)):
        write(f"{name}/config.json", document("in/config.json"))
        save_file(state | {"x.input_scale": torch.tensor(scale)}, f"{name}/model.safetensors")
    assert_same("a", "a")
    assert streamconv.diff("a", "b").tensors["x.input_scale"].largest == 1


def test_a_scheme_that_cannot_be_undone_is_compared_as_stored():
    fp8_folder(quant_method="gptq", bits=8)
    assert "x.weight_scale_inv" in assert_same("in", edited("in")).tensors
    settings = document("in/config.json")["quantization_config"] | {"bits": 4}
    assert mattering(streamconv.diff("in", edited("in", quantization_config=settings))) == {"quantization_config.bits"}


@pytest.mark.parametrize("remote_side", [0, 1])
def test_a_remote_source_is_fetched_once(remote_side, small_tiles):  # noqa: F811
    file = llmc_gpt2(state=nanogpt_state(LinearGpt2(layers=1, width=24)))
    streamconv.convert(file, "out")
    with FileServer(".") as server:
        sources = ["out", "out"]
        sources[remote_side] = f"{server.url}/{file}"
        progress = []
        assert_same(*sources, progress=lambda *counts: progress.append(counts))
    assert server.bytes_sent < 2.5 * file.stat().st_size
    assert progress[-1][0] == progress[-1][1] == sum(tensor.nbytes for tensor in tensors().values())
