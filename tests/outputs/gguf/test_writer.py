"""GGUF as a destination: from other sources, planned, split, resumed and verified."""

import json
import os
import shlex
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import streamconv
from streamconv.errors import (
    ConfigError,
    DestinationError,
    LayoutError,
    ReadOptionError,
    StreamconvError,
    UsageError,
    VerificationError,
)
from tests.support import quantizers, sources
from tests.support.adapters import adapt
from tests.support.gguf_files import (
    VOCAB,
    assert_same_outputs,
    in_llama_cpp,
    keys_of,
    run,
    save_tokenizer,
    saved_model,
    tensors_of,
    types_of,
)
from tests.support.models import LinearGpt2, nanogpt_state
from tests.support.plain import command, contents, flip, mentions, noted, refusal, write
from tests.support.publishing import failing_at, stop_at
from tests.support.servers import FileServer, HubServer


def splits(stem="model"):
    return sorted(str(path) for path in Path().glob(f"{stem}-*-of-*.gguf"))


def test_from_an_llmc_file_against_its_own_forward_pass():
    model = LinearGpt2(vocab=VOCAB)
    sources.llmc_gpt2("model.bin", nanogpt_state(model))
    save_tokenizer("tokenizer")
    streamconv.convert("model.bin", "model.gguf", tokenizer="tokenizer")
    ids, logits = in_llama_cpp("model.gguf", "the cat sat")
    torch.testing.assert_close(logits, model(torch.tensor([ids]))[-1].detach(), atol=0.01, rtol=0)


@pytest.mark.parametrize(("architecture", "layout"), [("llama", "meta"), ("qwen3_moe", "torchtitan")])
def test_a_trainers_layout_gives_the_bytes_that_its_folder_gives(architecture, layout):
    saved_model(architecture, rms_norm_eps=1e-5)
    streamconv.convert("hf", "trainers", to=layout)
    streamconv.convert("trainers", "model.gguf", quantize="q8_0")
    streamconv.convert("hf", "direct.gguf", quantize="q8_0")
    assert contents("model.gguf") == contents("direct.gguf")


@pytest.mark.parametrize("base", ["hf", "base.gguf"])
def test_an_adapter_is_merged_on_the_way(base):
    adapted = adapt(saved_model("llama"), target_modules=["q_proj", "k_proj", "down_proj"])
    streamconv.convert("hf", "base.gguf")
    streamconv.convert(base, "tuned.gguf", lora="adapter", quantize="q8_0")
    ids, logits = in_llama_cpp("tuned.gguf")
    expected = adapted(torch.tensor([ids])).logits[0, -1]
    assert (logits - expected).norm() < 0.1 * expected.norm() < (in_llama_cpp("base.gguf")[1] - expected).norm() / 4


def test_an_adapter_on_a_quantized_base_needs_a_type_and_changes_only_its_own_matrices():
    adapt(saved_model("llama", width=256), target_modules=["q_proj"])
    streamconv.convert("hf", "base.gguf", quantize="q4_k_m")
    with refusal(ReadOptionError, "Q4_K", "Q6_K", "--quantize"):
        streamconv.convert("base.gguf", "tuned.gguf", lora="adapter")
    streamconv.convert("base.gguf", "tuned.gguf", lora="adapter", quantize="q4_k_m")
    base, tuned = tensors_of("base.gguf"), tensors_of("tuned.gguf")
    changed = {name for name in base if base[name].data.tobytes() != tuned[name].data.tobytes()}
    assert changed == {"blk.0.attn_q.weight", "blk.1.attn_q.weight"}


def test_an_fp8_source_is_dequantized_on_the_way():
    state = saved_model("llama", "plain").state_dict()
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    weight = quantizers.fp8((64, 64), (16, 16), settings, leaf="weight_scale_inv")
    state |= quantizers.named("model.layers.0.mlp.up_proj", weight)
    quantizers.save_quantized(state, weight.settings, **json.loads(Path("plain/config.json").read_text()))
    with refusal(ReadOptionError, "fp8", "--quantize"):
        streamconv.convert("in", "model.gguf", tokenizer="plain")
    streamconv.convert("in", "model.gguf", tokenizer="plain", quantize="q8_0")
    expected = gguf.quantize(weight.values.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert tensors_of("model.gguf")["blk.0.ffn_up.weight"].data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
@pytest.mark.parametrize("quantize", [None, "q4_k_m"])
def test_the_bytes_do_not_depend_on_the_budget_and_the_plan_has_their_size(architecture, quantize, tiny_tiles):
    saved_model(architecture, width=256, dtype=torch.bfloat16)
    planned = json.loads(
        command("plan", "hf", "--json", *(["--quantize", quantize] if quantize else ["x.gguf"])).stdout
    )
    tiny_tiles(tile=1 << 22, window=1 << 21)
    streamconv.convert("hf", "usual.gguf", quantize=quantize, workers=1)
    assert planned["shards"][0]["size"] == os.path.getsize("usual.gguf")
    types = {each["name"]: each["dtype"].upper().replace("LOAT", "") for each in planned["tensors"]}
    assert types == types_of("usual.gguf")
    shapes = {name: tensor.shape.tolist()[::-1] for name, tensor in tensors_of("usual.gguf").items()}
    assert {each["name"]: each["shape"] for each in planned["tensors"]} == shapes
    tiny_tiles(tile=100_000, window=70_000)
    streamconv.convert("hf", "small.gguf", quantize=quantize, workers=3)
    assert contents("small.gguf") == contents("usual.gguf")


def test_a_remote_source_is_fetched_once_though_it_is_transposed_and_quantized(tiny_tiles):
    saved_model("gpt2", width=256)
    tiny_tiles(tile=300_000, window=100_000)
    streamconv.convert("hf", "local.gguf", quantize="q4_k_m")
    with FileServer("hf") as server:
        streamconv.convert(f"{server.url}/model.safetensors", "remote.gguf", quantize="q4_k_m")
    assert contents("remote.gguf") == contents("local.gguf")
    assert server.bytes_sent < 1.2 * os.path.getsize("hf/model.safetensors")

    with FileServer(".") as server:
        assert streamconv.diff(f"{server.url}/remote.gguf", "local.gguf").same


@pytest.mark.parametrize("limit", [None, "300kB"])
def test_an_interrupted_run_resumes(limit, tiny_tiles):
    saved_model("llama", width=256)
    options = {"quantize": "q5_k_m", "max_shard_size": limit}
    tiny_tiles(tile=20_000, window=100_000)
    streamconv.convert("hf", "whole/model.gguf", **options)
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert("hf", "out/model.gguf", progress=stop_at(0.6), **options)
    assert not list(Path("out").glob("*.gguf"))
    assert streamconv.convert("hf", "out/model.gguf", **options).bytes_resumed > 100_000
    assert contents("out") == contents("whole")


def test_splits_stay_within_their_size_and_llama_cpp_runs_and_merges_them():
    saved_model("qwen3_moe")
    result = streamconv.convert("hf", "model.gguf", max_shard_size="100kB")
    assert [(file.name, file.size) for file in result.plan.files] == [(n, os.path.getsize(n)) for n in splits()]
    assert len(splits()) > 4 and max(map(os.path.getsize, splits())) <= 100_000
    assert not os.path.exists("model.gguf") and splits()[0] in result.plan.run
    assert_same_outputs(splits()[0], "hf")
    streamconv.verify("hf", "model.gguf", max_shard_size="100kB")
    run("llama-gguf-split", "--merge", splits()[0], "merged.gguf")
    assert streamconv.diff("hf", "merged.gguf").same
    flip(splits()[2], -1 % os.path.getsize(splits()[2]))
    with refusal(VerificationError, "model-00003-of-00006.gguf", "blk.1.attn_q.weight"):
        streamconv.verify("hf", "model.gguf", max_shard_size="100kB")


@pytest.mark.parametrize("limit", [None, "100kB"])
def test_it_may_go_in_the_sources_folder(limit):
    saved_model("llama")
    for _ in range(2):
        streamconv.convert("hf", "hf/model.gguf", max_shard_size=limit, overwrite=True)
    streamconv.verify("hf", "hf/model.gguf", max_shard_size=limit)


def test_splits_are_uploaded():
    saved_model("llama")
    arguments = ["convert", "hf", "model.gguf", "--max-shard-size", "200kB", "--push-to-hub", "tester/model"]
    with HubServer() as server:
        env = {"HF_ENDPOINT": server.url, "HF_TOKEN": server.TOKEN, "HF_HOME": "home", "HF_HUB_DISABLE_XET": "1"}
        done = command(*arguments, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert server.files == {name: Path(name).read_bytes() for name in splits()} and len(splits()) > 1


def test_a_model_that_fits_the_size_is_one_file():
    saved_model("llama")
    streamconv.convert("hf", "model.gguf", max_shard_size="5GB")
    assert not splits() and "split.count" not in keys_of("model.gguf")


def test_splits_replace_only_what_their_destination_gave_before():
    saved_model("llama")
    streamconv.convert("hf", "model.gguf")
    streamconv.convert("hf", "model-v2.gguf", max_shard_size="200kB")
    others = splits("model-v2")
    with refusal(DestinationError, "model.gguf", "--overwrite"):
        streamconv.convert("hf", "model.gguf", max_shard_size="100kB")
    with refusal(DestinationError, "model.gguf", "source"):
        streamconv.convert("model.gguf", "model.gguf", max_shard_size="100kB", overwrite=True)
    for limit in ("100kB", "200kB", "200kB"):
        names = streamconv.convert("hf", "model.gguf", max_shard_size=limit, overwrite=True).plan.names
        assert sorted(map(str, Path().glob("*.gguf"))) == sorted([*names, *others])

    joined = streamconv.convert(names[-1], "model.gguf")
    assert noted(joined.plan.notes, "output", *names) and all(map(os.path.exists, names))
    assert_same_outputs("model.gguf", "hf")


@pytest.mark.slow
def test_a_crash_while_splits_are_replaced_never_leaves_a_mixed_set():
    saved_model("llama", "old", num_hidden_layers=1)
    saved_model("llama", "new", num_hidden_layers=1)
    options = {"max_shard_size": "150kB", "overwrite": True, "workers": 1}
    sets = []
    for source in ("old", "new"):
        first = streamconv.convert(source, f"{source}-out/model.gguf", **options).plan.names[0]
        sets.append(contents(f"{source}-out"))
    for number in range(1000):
        streamconv.convert("old", "out/model.gguf", **options)
        with failing_at(number, for_good=True) as failed:
            try:
                streamconv.convert("new", "out/model.gguf", **options)
            except (StreamconvError, OSError):
                assert failed
        present = {name: digest for name, digest in contents("out").items() if "/" not in name}
        assert first not in present or present in sets
        if not failed:
            break
        streamconv.convert("new", "out/model.gguf", **options)
        assert contents("out") == sets[1]
    assert 20 < number < 999


def test_verify_reports_each_tensors_quantization_error():
    model = saved_model("llama", width=256)
    streamconv.convert("hf", "model.gguf", quantize="q4_k_m")
    errors = streamconv.verify("hf", "model.gguf", quantize="q4_k_m").quantized
    assert errors.keys() == {name for name, kind in types_of("model.gguf").items() if kind != "F32"}
    stored, exact = tensors_of("model.gguf")["blk.0.ffn_up.weight"], model.model.layers[0].mlp.up_proj.weight.detach()
    gaps = gguf.dequantize(stored.data, stored.tensor_type) - exact.numpy()
    error = errors["blk.0.ffn_up.weight"]
    expected = [np.sqrt(np.mean(gaps**2)), np.linalg.norm(gaps) / np.linalg.norm(exact), abs(gaps).max()]
    assert [error.rms, error.relative, error.largest] == pytest.approx(expected, rel=1e-4)
    printed = command("verify", "hf", "model.gguf", "--quantize", "q4_k_m", "-v").stdout
    assert any(mentions(line, "blk.0.ffn_up.weight", "q4_k", f"{error.relative:.2%}") for line in printed.splitlines())

    with refusal(VerificationError, "output.weight", "q6_k", "float32", "--quantize"):
        streamconv.verify("hf", "model.gguf")
    flip("model.gguf", stored.data_offset + 20)
    with refusal(VerificationError, "blk.0.ffn_up.weight", "[0, 0]"):
        streamconv.verify("hf", "model.gguf", quantize="q4_k_m")


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_the_summary_ends_with_a_command_that_runs(template):
    saved_model("llama", max_position_embeddings=131072)
    if template:
        write("hf/chat_template.jinja", template)
    last = command("convert", "hf", "my models/x.GGUF", "--quantize", "Q8_0").stdout.splitlines()[-1]
    title, name, *arguments = shlex.split(last)
    assert (title, name) == ("Run", "llama-cli" if template else "llama-completion")
    assert arguments[:4] == ["-m", "my models/x.GGUF", "-c", "4096"]
    one_turn = ["-p", "Hello", "-n", 4, "--single-turn", "--grammar", "root ::= [a-z]+"]  # it must write valid text
    assert run(name, *arguments, "-t", 1, *(one_turn if template else [])).stdout


@pytest.mark.parametrize(
    ("destination", "options", "kind", "names"),
    [
        ("out", {"quantize": "q8_0"}, UsageError, ["--quantize", "q8_0", ".gguf"]),
        ("x.gguf", {"quantize": "iq2_xs"}, UsageError, ["iq2_xs", "q4_k_m"]),
        ("x.gguf", {"quantize": "f16"}, UsageError, ["f16", "--dtype"]),
        ("x.gguf", {"dtype": "q8_0"}, UsageError, ["--dtype", "q8_0", "--quantize"]),
        ("x.gguf", {"from_": "none"}, UsageError, ["--from none", "GGUF"]),
        ("x.gguf", {"to": "meta"}, UsageError, ["--to", "GGUF"]),
        ("out", {"to": "gguf"}, LayoutError, ["DST", ".gguf"]),
        ("x-00001-of-00002.gguf", {}, DestinationError, ["split", "--max-shard-size"]),
        ("x.gguf", {"tokenizer": "none"}, ConfigError, ["tokenizer"]),
    ],
)
def test_refusals(destination, options, kind, names):
    saved_model("llama")
    with refusal(kind, *names):
        streamconv.convert("hf", destination, **options)
