"""`verify` names the options that convert had and it lacks, and what it names gets past the error."""

import json
import shlex

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import streamconv
from tests.support.numpy_models import arrays, bare_tokenizer, edit_model, random_adapter, random_llama, random_llmc
from tests.support.plain import command, document, flip, refusal, write

PROJECTIONS = [f"model.layers.{i}.self_attn.{x}_proj" for i in (0, 1) for x in "qv"]


def advised(source, destination, kind=streamconv.VerificationError, **options):
    with refusal(kind) as caught:
        streamconv.verify(source, destination, **options)
    return caught.value.keywords


@pytest.mark.parametrize(
    ("destination", "options"),
    [
        ("out", {"dtype": "bfloat16"}),
        ("out.safetensors", {"dtype": "float16"}),
        ("out.pt", {"dtype": "float16"}),
        ("out", {"to": "meta"}),
        ("out", {"layers": "1"}),
        ("out", {"layers": "1,0"}),
        ("out", {"quantize": "fp8"}),
        ("out", {"set": {"rms_norm_eps": 0.25}}),
        ("out.safetensors", {"set": {"rms_norm_eps": 0.25}}),
        ("out", {"dtype": "bfloat16", "to": "meta", "layers": "1"}),
    ],
    ids=str,
)
def test_the_options_are_found(destination, options):
    streamconv.convert(random_llama(), destination, **options)
    assert advised("hf", destination) == options


def llama_for_gguf():
    weights = arrays(random_llama(width=768))
    longer = {name: np.resize(array, (257, 768)) for name, array in weights.items() if len(array) == 100}
    edit_model("hf", weights | longer, vocab_size=257, bos_token_id=256, eos_token_id=256)
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save("hf/tokenizer.json")
    return "hf"


@pytest.mark.parametrize("options", [{"quantize": "q8_0"}, {"quantize": "q4_k_m"}, {"max_shard_size": "1MB"}], ids=str)
def test_those_of_a_gguf_file(options):
    streamconv.convert(llama_for_gguf(), "out.gguf", **options)
    found = advised("hf", "out.gguf")
    assert (found.keys(), found.get("quantize")) == (options.keys(), options.get("quantize"))
    assert streamconv.verify("hf", "out.gguf", **found).plan.destination == "out.gguf"


@pytest.mark.parametrize("options", [{"quantize": "q4_k_m"}, {"dtype": "float16"}], ids=str)
def test_the_type_that_a_quantized_source_needs_is_the_files_own(options):
    streamconv.convert(llama_for_gguf(), "fp8", quantize="fp8")
    streamconv.convert("fp8", "out.gguf", **options)
    assert advised("fp8", "out.gguf", streamconv.SourceError) == options


def test_those_of_a_distributed_checkpoint():
    options = {"to": "megatron", "format": "dcp", "dtype": "bf16", "max_shard_size": "20KB"}
    streamconv.convert(random_llama(), "out", **options)
    assert streamconv.verify("hf", "out", **advised("hf", "out")).plan.to_layout == "megatron"


def test_a_dropped_tensor():
    edit_model(random_llama(), arrays("hf") | {"extra.weight": arrays("hf")["model.norm.weight"]})
    streamconv.convert("hf", "out", drop="extra.*")
    assert advised("hf", "out", streamconv.StreamconvError) == {"drop": ["extra.weight"]}


def test_a_step_of_a_run():
    for step in (100, 200, 300):
        random_llama(f"run/checkpoint-{step}", scale=step)
        write(f"run/checkpoint-{step}/trainer_state.json", {"global_step": step})
    for number, options in enumerate([{"step": 100}, {"average_last": 2}]):
        streamconv.convert("run", f"out{number}", **options)
        assert advised("run", f"out{number}") == options


def test_what_only_the_user_knows_is_a_placeholder():
    random_adapter(PROJECTIONS)
    streamconv.convert(random_llama(), "merged", lora="adapter", dtype="fp16")
    assert advised("hf", "merged") == {"dtype": "float16", "lora": "ADAPTER"}
    write("mine.toml", streamconv.layouts("meta").replace("feed_forward", "ffn").replace("attention.", "attn."))
    streamconv.convert("hf", "own", to="mine.toml")
    assert advised("hf", "own") == {"to": "LAYOUT"}


def test_an_adapters_tokenizer_is_not_taken_for_an_option():
    random_adapter(PROJECTIONS)
    bare_tokenizer("adapter/tokenizer.json")
    streamconv.convert(random_llama(), "merged", lora="adapter")
    assert advised("hf", "merged") == {"lora": "ADAPTER"}


def test_the_destinations_tokenizer_is_advised_for_checking_the_rest():
    bare_tokenizer("own/tokenizer.json")
    bare_tokenizer(f"{random_llama()}/tokenizer.json", size=90)
    streamconv.convert("hf", "out", tokenizer="own")
    assert advised("hf", "out") == {"tokenizer": "out"}
    with refusal(streamconv.VerificationError, "another --tokenizer", "but the tokenizer", "--tokenizer out"):
        streamconv.verify("hf", "out", tokenizer="hf")
    assert streamconv.verify("hf", "out", tokenizer="out").plan.destination == "out"


def test_another_source_is_not_blamed_on_options():
    random_adapter(PROJECTIONS)
    bare_tokenizer("adapter/tokenizer.json")
    streamconv.convert(random_llama("other", scale=2), "merged", lora="adapter", set={"rms_norm_eps": 0.25})
    random_llama()
    with refusal(streamconv.VerificationError, "another source") as caught:
        streamconv.verify("hf", "merged", lora="adapter")
    assert (caught.value.arguments, list(caught.value.replaces)) == ([], [])


def test_a_needless_adapter_is_named():
    random_adapter(PROJECTIONS)
    streamconv.convert(random_llama(), "out")
    with refusal(streamconv.VerificationError) as caught:
        streamconv.verify("hf", "out", lora="adapter")
    assert caught.value.replaces == ["--lora"]


def test_the_order_of_keys_is_no_difference():
    edit_model(random_llama(), arrays("hf"), extra={"a": 1, "b": 2})
    streamconv.convert("hf", "out")
    write("out/config.json", document("out/config.json") | {"extra": {"b": 2, "a": 1}, "rms_norm_eps": 0.25})
    with refusal(streamconv.VerificationError, "rms_norm_eps") as caught:
        streamconv.verify("hf", "out")
    assert len(caught.value.details) == 1


@pytest.mark.parametrize("destination", ["mergd", "mergd.safetensors"])
def test_a_destination_that_does_not_exist(destination):
    random_llama()
    with refusal(streamconv.VerificationError) as caught:
        streamconv.verify("hf", destination)
    assert caught.value.where == destination
    assert "--overwrite" not in str(caught.value)


def test_the_printed_command_replaces_wrong_options_and_passes():
    streamconv.convert(random_llama(), "my out", dtype="fp16")
    failed = command("verify", "hf", "my out", "--dtype=bf16", "--layers", "0", "-q")
    words = shlex.split(failed.stderr.splitlines()[-1])
    assert (failed.returncode, words) == (1, ["streamconv", "verify", "hf", "my out", "-q", "--dtype", "float16"])
    assert command(*words[1:]).returncode == 0


def test_damage_is_not_blamed_on_an_option():
    file = streamconv.convert(random_llmc(), "out").plan.files[0]
    flip(f"out/{file.name}", file.size - 100)
    assert advised("model.bin", "out") == {}


def test_a_credential_in_the_destination_is_not_advised():
    streamconv.convert(random_llama(), "out")
    write("out/config.json", document("out/config.json") | {"wandb_api_key": "MADEUP"})
    failed = command("verify", "hf", "out", "--json")
    assert json.loads(failed.stdout)["error"]["kind"] == "VerificationError"
    assert "MADEUP" not in failed.stdout + failed.stderr
