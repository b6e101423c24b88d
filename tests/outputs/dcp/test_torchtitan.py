"""Folders from which torchtitan starts training."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from msgspec import UNSET
from tokenizers import Tokenizer, models

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import LayoutError
from streamconv.layout import registry
from streamconv.outputs.dcp import torchtitan
from tests.support import frontier
from tests.support.models import VOCAB
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, refusal, write

TOKENS = torch.randint(VOCAB, (1, 24), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 3.0}
LINEAR = {"rope_type": "linear", "factor": 3.0}
TIED, BIASES = {"tie_word_embeddings": True}, {"attention_bias": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
MODELS = {
    "llama": TIED | BIASES | {"mlp_bias": True, "head_dim": 12, "rope_scaling": LLAMA3},
    "mistral": {"sliding_window": 3, "rope_scaling": LINEAR},
    "mixtral": {"num_local_experts": 4},
    "qwen2": WINDOW | {"max_window_layers": 1},
    "qwen3": TIED | {"head_dim": 16, "rope_scaling": YARN | {"attention_factor": 1.0, "beta_fast": 4}},
    "qwen3_moe": EXPERTS | BIASES | WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "deepseek_v3": BIASES | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "gpt_oss": {"num_local_experts": 4, "layer_types": ["full_attention"] + ["sliding_attention"] * 2},
    "qwen3_5_text": TIED | BIASES,
    "qwen3_5_moe_text": EXPERTS,
    "qwen3_next": EXPERTS | {"norm_topk_prob": False},
}


@pytest.fixture(autouse=True)
def llamas_family(monkeypatch):
    for model_type in MODELS.keys() - frontier.SETTINGS.keys():
        monkeypatch.setitem(frontier.SETTINGS, model_type, {"intermediate_size": 40, "num_key_value_heads": 2})


def save(model_type, folder="hf", **changes):
    """Save a model with a tokenizer, and return its logits. Its epsilon is large enough to show in them."""
    model = frontier.tiny(model_type, **MODELS[model_type] | {"rms_norm_eps": 0.01} | changes)
    model.save_pretrained(folder)
    if model_type == "deepseek_v3":
        frontier.with_mtp(Path(folder))
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCAB)}, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="t1", eos_token="t2").save_pretrained(folder)
    return frontier.logits_of(model, TOKENS)


def convert(source="hf", destination="ckpt", **options):
    return streamconv.convert(source, destination, to="torchtitan", format="dcp", **options)


def test_a_copy_of_the_layout_gets_the_recipe_only_with_its_keys():
    save("llama")
    text = streamconv.layouts("torchtitan-llama3")
    streamconv.convert("hf", "same", to=write("copy.toml", text), format="dcp")
    assert Path("same/recipe.py").exists()
    write("copy.toml", text.replace("[config]\n", '[config]\nhidden_act = "act"\n'))
    with refusal(LayoutError, "copy.toml"):
        streamconv.convert("hf", "other", to="copy.toml", format="dcp")


@pytest.mark.parametrize("model_type", MODELS)
def test_it_is_read_again_with_no_options(model_type):
    save(model_type)
    convert()
    streamconv.convert("ckpt", "out")
    assert_same_bits(tensors("out"), tensors("hf"))
    assert document("out/config.json")["model_type"] == model_type
    assert streamconv.diff("hf", "out").same


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "qwen3_next"])
def test_it_is_the_config_of_a_later_step(model_type):
    save(model_type, rope_scaling=None)
    convert()
    shutil.copytree("ckpt", "run/step-5", ignore=shutil.ignore_patterns("*.json", "*.py"))
    assert "config" not in [note.kind for note in streamconv.convert("run", "out", config="ckpt").plan.notes]
    assert streamconv.diff("hf", "out").same


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("qwen3", {"rope_scaling": YARN}),
        ("qwen3", {"rope_scaling": YARN | {"factor": 0.5}}),
        ("qwen3", {"rope_scaling": LLAMA3}),
        ("mixtral", {"rope_scaling": LINEAR}),
        ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("deepseek_v3", {"rope_scaling": LINEAR | {"mscale_all_dim": 0.5}}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("gpt_oss", {"rope_scaling": YARN | {"attention_factor": 1.0}}),
        ("qwen3_5_text", {"rope_scaling": YARN}),
    ],
)
def test_what_torchtitan_cannot_compute_is_refused(model_type, changes):
    save(model_type, **changes)
    with refusal(LayoutError, next(iter(changes))):
        convert()


def test_qwens_multi_token_layers_are_refused_with_the_option_that_drops_them():
    save("qwen3_next")
    frontier.with_mtp(Path("hf"))
    with refusal(LayoutError, "mtp", "--drop") as caught:
        convert()
    flag, pattern = caught.value.arguments
    convert(**{flag.lstrip("-"): [pattern]})


@pytest.mark.parametrize("model_type", MODELS)
def test_every_field_that_computes_reaches_the_recipe_or_is_checked(model_type):
    """A field with no key is refused unless it has its usual value, so it needs one."""
    layout = registry.serving(registry.load("torchtitan"), registry.ARCHITECTURES[model_type])[0]
    builder = Path(torchtitan.__file__).with_name("model_config.py.txt").read_text()
    switches = {weight.when for weight in layout.architecture.weights.values()} - {layout.architecture.mtp_count}
    for key, field in layout.architecture.fields.items():
        if key in layout.keys and (field.computes or key in switches):
            assert f'"{layout.keys[key].key}"' in builder, key
        elif field.computes:
            assert field.usual is not UNSET, key
        else:
            assert key not in switches, key


def test_the_summary_has_the_settings_in_brief():
    save("gpt_oss", num_hidden_layers=6, layer_types=MODELS["gpt_oss"]["layer_types"] * 2)
    settings = streamconv.plan("hf", "ckpt", to="torchtitan", format="dcp").settings[0].split()
    assert {"n_layers=6", "layer_types=[full_attention,sliding_attention*2]*2"} <= set(settings)


def test_a_folder_without_a_tokenizer_gets_a_note():
    frontier.tiny("llama").save_pretrained("hf")
    assert "tokenizer" in [note.kind for note in streamconv.plan("hf", "ckpt", to="torchtitan", format="dcp").notes]


def test_a_mixtral_from_another_recipe_is_asked_for_its_rope():
    expected = save("mixtral")
    convert()
    for name in ("streamconv.json", "model_args.json"):
        os.remove(f"ckpt/{name}")
    with refusal(MissingValuesError, "complex_rope"):
        streamconv.convert("ckpt", "out", config="hf")
    streamconv.convert("ckpt", "out", config="hf", set={"complex_rope": False})
    torch.testing.assert_close(frontier.loaded_logits("out", TOKENS), expected)


@pytest.mark.slow
def test_the_real_torchtitan_gives_transformers_logits_and_trains():
    """Every architecture under tensor and expert parallelism, and two also with FSDP and on one rank."""
    if not os.environ.get("TORCHTITAN") and not os.environ.get("CI"):
        pytest.skip("scripts/test installs torchtitan and sets TORCHTITAN")
    expected, jobs = {}, []
    for model_type in MODELS:
        expected[model_type] = save(model_type, f"hf/{model_type}")
        arguments = shlex.split(convert(f"hf/{model_type}", "ckpt").plan.run)[-4:]
        os.rename("ckpt", model_type)
        experts = 2 if "moe_args" in document(f"{model_type}/model_args.json") else 1
        job = {"folder": model_type, "arguments": arguments, "tokens": TOKENS[0].tolist(), "trains": True}
        parallelism = {"tensor_parallel_degree": 2, "expert_parallel_degree": experts}
        jobs.append(job | {"output": f"runs/{model_type}", "ranks": 2, "parallelism": parallelism})
        if model_type in ("llama", "deepseek_v3"):
            jobs.append(job | {"output": f"fsdp/{model_type}", "ranks": 4, "parallelism": parallelism})
            jobs.append(job | {"output": f"alone/{model_type}", "ranks": 1, "parallelism": {}})

    program = Path(frontier.__file__).with_name("titan_trainer.py")
    environment = os.environ | {"PYTHONPATH": os.environ["TORCHTITAN"]}
    subprocess.run([sys.executable, "-P", program, write("jobs.json", json.dumps(jobs))], env=environment, check=True)

    for job in jobs:
        logits = torch.load(f"{job['output']}/logits-{job['ranks'] - 1}.pt")
        torch.testing.assert_close(logits["loaded"], expected[job["folder"]], atol=1e-4, rtol=0, msg=job["output"])
        assert not torch.allclose(logits["trained"], logits["loaded"], atol=1e-3)
        streamconv.convert(f"{job['output']}/checkpoint", "out", config=job["folder"], overwrite=True)
        assert document("out/config.json")["model_type"] == job["folder"]
        torch.testing.assert_close(frontier.loaded_logits("out", TOKENS), logits["trained"], atol=1e-4, rtol=0)
