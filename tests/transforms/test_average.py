"""--average and --average-last, against torch's arithmetic and transformers' loading."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv import ConfigError, DataError, MismatchError, UsageError
from streamconv.errors import DestinationError, ReadOptionError
from tests.support import classes, gguf_files
from tests.support.models import TOKENS
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import command, contents, document, mentions, refusal, write
from tests.support.sources import hf_folder, hf_model, tiny_pipeline


def mean(states, weights=None):
    weights = weights or [1] * len(states)
    total = {name: sum(state[name].float() * w for state, w in zip(states, weights, strict=True)) for name in states[0]}
    return {name: (each / sum(weights)).to(states[0][name].dtype) for name, each in total.items()}


def trainer_run(*steps, dtype=torch.bfloat16):
    for step in steps:
        hf_model("llama").to(dtype).save_pretrained(f"run/checkpoint-{step}")
        write(f"run/checkpoint-{step}/trainer_state.json", {"global_step": step})


def of_steps(*steps):
    return [tensors(f"run/checkpoint-{step}") for step in steps]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_newest_steps_are_summed_in_float32_and_rounded_once(dtype, tiny_tiles):
    trainer_run(50, 90, 100, 1000, dtype=dtype)
    plan = streamconv.convert("run", "out", average_last=3).plan
    assert_same_bits(tensors(), mean(of_steps(90, 100, 1000)))
    assert any(mentions(line, "step 90", "step 100", "step 1000") for line in plan.result)
    streamconv.verify("run", "out", average_last=3)
    assert streamconv.diff("run", "out", average_last=3).same
    assert not streamconv.diff("run", "out", average_last=2).same


def test_neither_an_unfinished_step_nor_the_final_model_counts():
    trainer_run(1, 2, 3)
    Path("run/checkpoint-3/trainer_state.json").unlink()
    hf_folder("llama", "run")
    streamconv.convert("run", "out", average_last=2)
    assert_same_bits(tensors(), mean(of_steps(1, 2)))
    with refusal(ReadOptionError, "2", "--average-last", "3"):
        streamconv.convert("run", "more", average_last=3)
    with refusal(ReadOptionError, "--step 1"):
        streamconv.convert("run", "more", average_last=2, step=1)


def test_step_names_the_newest_and_weights_go_from_the_oldest():
    trainer_run(1, 2, 3, 4)
    done = command("convert", "run", "out", "--average-last=2", "--step=3", "--average=run", "--weights=1,2,5")
    assert done.returncode == 0, done.stderr
    assert_same_bits(tensors(), mean(of_steps(2, 3, 4), [1, 2, 5]))


@pytest.mark.parametrize("form", ["b.pt", "b.gguf", "megatron", "meta", "bare"])
def test_another_source_may_be_in_any_format(form):
    for folder in "ab":
        gguf_files.saved_model("llama", folder)
    if form == "bare":  # it has no config, and so takes the first source's
        Path(form).mkdir()
        torch.save(tensors("b"), "bare/model.pt")
    else:
        streamconv.convert("b", form, to=None if "." in form else form)
    streamconv.convert("a", "out", average=form, weights=[3, 1])
    assert_same_bits(tensors(), mean([tensors("a"), tensors("b")], [3, 1]))


def test_a_trainers_steps_are_read_with_the_same_options():
    states = [hf_model("gpt2").state_dict() for _ in range(2)]
    Path("run").mkdir()
    for step, state in enumerate(states):
        torch.save({"ema": state, "model": hf_model("gpt2").state_dict()}, f"run/step_{step}.pt")
    model = hf_model("gpt2")
    streamconv.convert("run", "out", average_last=2, key="ema", config=model.config.to_dict(), tokenizer="none")
    model.load_state_dict(mean(states))
    assert_logits(model(TOKENS).logits[0].detach())


@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLM", "BertForMaskedLM", "LlavaForConditionalGeneration"])
def test_a_folder_and_a_state_dict_of_any_class(name):
    first, second, loaded = (classes.tiny(name) for _ in range(3))
    first.save_pretrained("a")
    first.config.save_pretrained("b")
    torch.save(second.state_dict(), "b/model.pt")
    streamconv.convert("a", "out", average="b")
    streamconv.load_into(loaded, "b", average="a")
    first.load_state_dict(mean([first.state_dict(), second.state_dict()]))
    for model in (classes.reloaded(name, "out"), loaded):
        torch.testing.assert_close(classes.logits(model), classes.logits(first))


def test_each_part_of_a_pipeline():
    for folder in "ab":
        tiny_pipeline().save_pretrained(folder)
    streamconv.convert("a", "out", average="b")
    assert_same_bits(tensors("out/unet"), mean([tensors("a/unet"), tensors("b/unet")]))


def test_the_mean_goes_to_gguf_and_is_sampled():
    for folder in "ab":
        gguf_files.saved_model("qwen3", folder)
    streamconv.convert("a", "out", average="b")
    streamconv.convert("a", "out.gguf", average="b")
    gguf_files.assert_same_outputs("out.gguf", "out")
    assert streamconv.sample("a", average="b", tokens=0).perplexity == streamconv.sample("out", tokens=0).perplexity
    with refusal(UsageError, "--diagnose"):
        streamconv.sample("a", average="b", diagnose=True)


@pytest.mark.parametrize(
    ("architecture", "config", "kind", "named"),
    [
        ("llama", {"rope_theta": 5e5}, ConfigError, "rope_theta"),
        ("llama", {"hidden_act": "gelu"}, ConfigError, "hidden_act"),
        ("llama", {"num_hidden_layers": 1}, ConfigError, "num_hidden_layers"),
        ("llama", {"tie_word_embeddings": True}, MismatchError, "lm_head"),
        ("llama", {"attention_bias": True}, MismatchError, "q_proj.bias"),
        ("gemma", {}, ConfigError, "model_type"),
    ],
)
def test_another_model_is_refused_either_way_round(architecture, config, kind, named):
    sources = [hf_folder("llama", "a"), hf_folder(architecture, "b", **config)]
    for first, second in (sources, sources[::-1]):
        with refusal(kind, named):
            streamconv.convert(first, "out", average=second)


def test_keys_that_change_nothing_may_differ_and_set_applies_to_all():
    hf_folder("llama", "a", attention_dropout=0.1, rope_theta=1e3)
    hf_folder("llama", "b", use_cache=False, eos_token_id=5)
    streamconv.convert("a", "out", average="b", set={"rope_theta": 1e3})
    assert_same_bits(tensors(), mean([tensors("a"), tensors("b")]))


def test_vocabularies_are_compared_by_their_tokens():
    for folder in "ab":
        gguf_files.saved_model("llama", folder)
    tokenizer = document("b/tokenizer.json")
    write("b/tokenizer.json", tokenizer)  # in other bytes
    assert contents("a/tokenizer.json") != contents("b/tokenizer.json")
    streamconv.plan("a", average="b")
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    write("b/tokenizer.json", tokenizer)
    with refusal(ConfigError, "vocabular", f"id {ids['b']}"):
        streamconv.convert("a", "out", average="b")
    streamconv.plan("a", average="b", ignore_key="tokenizer")


def plain(**changes):
    first = {"w": torch.randn(4, 3), "table": torch.arange(5), "bn.num_batches_tracked": torch.tensor(7)}
    first["mask"] = torch.tensor([0, -torch.inf, torch.finfo().min])
    save_file(first, "a.safetensors")
    save_file(first | changes, "b.safetensors")
    return first


def test_counters_are_the_first_sources_and_masks_stay():
    first = plain(**{"bn.num_batches_tracked": torch.tensor(9)})
    streamconv.convert("a.safetensors", "out", average="b.safetensors")
    assert_same_bits(tensors(), first)


@pytest.mark.parametrize(
    ("changes", "kind", "names"),
    [
        ({"table": torch.tensor([0, 1, 2, 9, 4])}, DataError, ["table", "[3]"]),
        ({"table": torch.arange(5.0)}, MismatchError, ["table", "float32", "int64"]),
        ({"w": torch.zeros(3, 4)}, MismatchError, ["[3, 4]", "[4, 3]"]),
        ({"w": torch.full((4, 3), torch.nan)}, DataError, ["nan"]),
        ({"w": torch.full((4, 3), torch.inf)}, DataError, ["inf"]),
    ],
)
def test_tensors_that_have_no_mean_are_refused(changes, kind, names):
    plain(**changes)
    with refusal(kind, "b.safetensors", *names):
        streamconv.convert("a.safetensors", "out", average="b.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "1"},
        {"average": "a", "weights": "1,2,3"},
        {"average": "a", "weights": "0,0"},
        {"average": "a", "weights": "2,-1"},
        {"average": "a", "weights": "1,nan"},
        {"average_last": 0},
        {"average_last": 2.5},
    ],
)
def test_senseless_options(options):
    hf_folder("llama", "a")
    with refusal(UsageError, "--" + [*options][-1].replace("_", "-")):
        streamconv.plan("a", **options)


def test_no_source_of_the_average_is_overwritten():
    before = contents(hf_folder("llama", "b"))
    with pytest.raises(DestinationError):
        streamconv.convert(hf_folder("llama", "a"), "b", average="b", overwrite=True)
    assert contents("b") == before


def test_comparing_the_configs_leaves_the_written_one_as_it_was():
    classes.tiny("GptOssForCausalLM").save_pretrained("a")
    config = {key: value for key, value in document("a/config.json").items() if key != "rope_parameters"}
    write("a/config.json", config | {"rope_scaling": None})
    streamconv.convert("a", "plain")
    streamconv.convert("a", "out", average="a")
    assert document("out/config.json") == document("plain/config.json")


def test_classifiers_must_have_the_same_labels():
    for folder, labels in (("a", "xyz"), ("b", "yxz")):
        model = classes.tiny("LlamaForSequenceClassification")
        model.config.id2label = dict(enumerate(labels))
        model.save_pretrained(folder)
    with refusal(ConfigError, "id2label"):
        streamconv.convert("a", "out", average="b")


def test_key_reaches_a_file_that_is_averaged_with_a_folder():
    states = [hf_model("llama").state_dict() for _ in range(2)]
    Path("b").mkdir()
    torch.save(dict(zip(("model", "ema"), states, strict=True)), "b/ckpt.pt")
    streamconv.convert(hf_folder("llama", "a"), "out", average="b/ckpt.pt", key="ema")
    assert_same_bits(tensors(), mean([tensors("a"), states[1]]))


def test_with_the_run_of_an_adapter():
    trainer_run(1, 2)
    tuned = peft.get_peft_model(hf_model("llama"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained("tuning/checkpoint-9")
    write("tuning/checkpoint-9/trainer_state.json", {"global_step": 9})
    streamconv.convert("run", "out", average_last=2, lora="tuning", dtype="fp32")
    with torch.no_grad():
        average = mean([{name: each.float() for name, each in state.items()} for state in of_steps(1, 2)])
        for name, parameter in tuned.get_base_model().named_parameters():
            parameter.copy_(average.get(name.replace(".base_layer", ""), parameter))
        assert_logits(tuned(TOKENS).logits[0])
    with refusal(ReadOptionError, "--lora"):
        streamconv.convert("tuning", "out.gguf")


def test_a_head_that_only_another_source_stores_must_be_its_embedding():
    for folder in "ab":
        hf_folder("gemma", folder)
    stored = tensors("b")
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, "b/model.safetensors")
    streamconv.convert("a", "same", average="b")
    save_file(stored | {"lm_head.weight": -stored["model.embed_tokens.weight"]}, "b/model.safetensors")
    with refusal(DataError, "lm_head"):
        streamconv.convert("a", "out", average="b")
