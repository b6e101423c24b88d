"""--diagnose, on sources that torch has rearranged. Each fix, applied as printed, must give the model back."""

import json
import re
import shlex
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ReadOptionError
from streamconv.inference.diagnose.metrics import PerplexityMetric, Score
from streamconv.inference.runtime.scheduler import Scheduler
from streamconv.inference.sampling import PARAGRAPH
from streamconv.layout import registry, toml_format
from streamconv.layout.toml_format import line_of
from tests.support.mistakes import each, in_rope, save_mistaken, stating, swapped
from tests.support.models import HEAD, HEADS, KV_HEADS, VOCAB, WIDTH
from tests.support.outputs import logits, tensors
from tests.support.plain import command, contents, mentions, noted, refusal, write
from tests.support.sampling import blocks_of, letters_tokenizer, save_reference, with_fix
from tests.support.sources import hf_model

IDS = torch.randint(VOCAB, (1, 16), generator=torch.Generator().manual_seed(0))
TEXT = PARAGRAPH[:80]


ROTATED = ("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight", "q_proj.bias", "k_proj.bias")
INTERLEAVED = each(ROTATED, lambda t: t.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2))
MINUS_ONE = each(("norm.weight", "ln_1.weight", "ln_2.weight", "ln_f.weight"), lambda t: t - 1)
GROUPED = each(
    ("c_attn.weight", "c_attn.bias"), lambda t: t.unflatten(-1, (3, HEADS, -1)).transpose(-3, -2).flatten(-3)
)
QKV = ("c_attn.weight", "c_attn.bias")
THREE_HEADS = stating(num_attention_heads=3, num_key_value_heads=1, head_dim=16)


@torch.no_grad()
def assert_fixed(model, diagnosis, count, source="hf", **options):
    assert (diagnosis.verdict, len(diagnosis.mistakes)) == ("mistaken", count)
    streamconv.convert(source, "out", **with_fix(diagnosis, **options))
    torch.testing.assert_close(logits("out", IDS), model(IDS).logits[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "mistakes"),
    [
        ("gpt2", [GROUPED]),
        ("gpt2", [each(QKV, lambda t: t.unflatten(-1, (3, -1))[..., [1, 2, 0], :].flatten(-2))]),
        ("gpt2", [stating(activation_function="gelu")]),
        ("gpt2", [each("attn.c_proj.weight", torch.t), stating(n_head=4)]),
        ("gpt2", [MINUS_ONE, stating(layer_norm_epsilon=1e-4)]),
        ("llama", [each(("q_proj.weight", "o_proj.weight"), torch.t)]),
        ("llama", [swapped("k_proj", "v_proj")]),
        ("llama", [THREE_HEADS, swapped("gate_proj", "up_proj")]),
        ("llama", [INTERLEAVED, in_rope(rope_theta=5e5), stating(rms_norm_eps=1e-5)]),
        ("qwen2", [INTERLEAVED]),
        ("qwen3", [INTERLEAVED, MINUS_ONE]),
        ("mixtral", [swapped(".w1.", ".w3."), stating(num_experts_per_tok=1)]),
    ],
)
def test_a_reference_finds_the_mistakes_of_an_untrained_model(architecture, mistakes):
    model = hf_model(architecture, **({"head_dim": HEAD} if architecture == "qwen3" else {}))
    save_reference(model, blocks_of(model), IDS)
    save_mistaken(model, *mistakes)
    result = streamconv.sample("hf", reference="reference.pt", diagnose=True)
    assert not result.passed
    assert_fixed(model, result.diagnosis, len(mistakes))


def test_a_reference_of_other_weights_gets_no_fix():
    hf_model("llama").save_pretrained("hf")
    save_reference(hf_model("llama"), [], IDS)
    result = streamconv.sample("hf", reference="reference.pt", diagnose=True)
    assert (result.passed, result.diagnosis.verdict, result.diagnosis.rules) == (False, "cannot judge", [])


@pytest.mark.parametrize("mistakes", [[], [INTERLEAVED]])
def test_16_bits_of_a_freshly_initialised_model_are_not_taken_at_their_word(mistakes):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(hf_model("llama").config, dtype=torch.float16)
    save_reference(model, blocks_of(model), IDS)
    save_mistaken(model, *mistakes)
    result = streamconv.sample("hf", reference="reference.pt")
    assert (result.reference.matches, result.passed) == (True, not mistakes)
    assert not any("eps" in each.change for each in result.diagnosis.alternatives)


def test_a_scaling_that_hides_within_the_tolerance_is_found_unasked():
    import transformers

    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = hf_model("llama", head_dim=64, rope_parameters=scaling, max_position_embeddings=131072).config
    model = transformers.AutoModelForCausalLM.from_config(config)
    save_reference(model, blocks_of(model), IDS)
    model.save_pretrained("hf")
    assert streamconv.sample("hf", reference="reference.pt").diagnosis is None
    done = command("sample", "hf", "--reference", "reference.pt", "--set", "rope_scaling=null")
    assert done.returncode == 1
    fix = shlex.split(re.search("--set '?rope_scaling=.*", done.stdout)[0])
    assert json.loads(fix[1].removeprefix("rope_scaling=")) | {"rope_theta": 5e5} == scaling


def test_a_fix_that_is_not_the_whole_story_says_so():
    model = hf_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 7777.0})
    save_reference(model, [], IDS)
    save_mistaken(model, INTERLEAVED, in_rope(rope_theta=1e4))
    result = streamconv.sample("hf", reference="reference.pt", diagnose=True)
    (mistake,) = result.diagnosis.mistakes
    assert mentions(mistake.change, "RoPE", "interleaved")
    assert not result.reference.matches
    assert noted(result.notes, "sampling", "fix", "reference")


def test_a_fused_matrix_in_a_users_layout():
    """Its qkv is grouped by head, and its gate and up alternate. The layout says neither."""
    model = hf_model("llama")
    save_reference(model, [], IDS)
    model.save_pretrained("hf")
    state, rules = tensors("hf"), []
    for fused, module, names, groups in [("qkv", "self_attn", "q k v", KV_HEADS), ("w", "mlp", "gate up", 80)]:
        pieces = [f"model.layers.{{i}}.{module}.{name}_proj.weight" for name in names.split()]
        rules.append(f'"{{i}}.{fused}" = {{ concat = {json.dumps(pieces)} }}')
        for i in range(2):
            matrices = [state.pop(piece.format(i=i)).view(groups, -1, WIDTH) for piece in pieces]
            state[f"{i}.{fused}"] = torch.cat(matrices, 1).flatten(0, 1)
    save_file(state, "hf/model.safetensors")
    write("mine.toml", streamconv.layouts("hf-llama") + "\n".join(rules) + "\n")
    notes = streamconv.convert("hf", "wrong", from_="mine.toml", set={"hidden_act": "silu"}).plan.notes
    assert noted(notes, "output", "streamconv sample", "--diagnose")
    assert not noted(streamconv.plan("wrong", from_="hf", to="meta").notes, "output", "--diagnose")
    diagnosis = streamconv.sample("hf", reference="reference.pt", diagnose=True, from_="mine.toml").diagnosis
    assert_fixed(model, diagnosis, 2)


def test_a_layouts_flag_is_fixed_by_set():
    model = hf_model("llama")
    save_reference(model, [], IDS)
    save_mistaken(model, INTERLEAVED)
    text = streamconv.layouts("hf-llama")
    for name in (f'"model.layers.{{i}}.self_attn.{x}_proj.weight"' for x in "qk"):
        text = text.replace(f"= {name}", f'= {{ name = {name}, interleave = "pairs" }}')
    layout = write("flagged.toml", text)
    diagnosis = streamconv.sample(
        "hf", reference="reference.pt", diagnose=True, from_=layout, set={"pairs": False}
    ).diagnosis
    assert (diagnosis.set, diagnosis.rules) == ({"pairs": True}, [])
    assert_fixed(model, diagnosis, 1, from_=layout)


@cache
def trained():
    """A Llama that has learned one sentence."""
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(hf_model("llama", max_position_embeddings=128).config)
    ids = torch.tensor([letters_tokenizer("tokenizer.json").encode(TEXT).ids])
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(80):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return model.eval()


def by_perplexity(model, *mistakes):
    save_mistaken(model, *mistakes)
    letters_tokenizer("hf/tokenizer.json")
    return ["sample", "hf", "--diagnose", "--text", write("text.txt", TEXT)]


def test_perplexity_finds_a_mistake_and_changes_nothing():
    arguments = by_perplexity(trained(), each("o_proj.weight", torch.t))
    before = contents(".")
    done = command(*arguments)
    assert (done.returncode, done.stderr, contents(".")) == (1, "", before)
    diagnosis = streamconv.sample("hf", text="text.txt", diagnose=True).diagnosis
    assert diagnosis.rules and all(f"  {line}\n" in done.stdout for line in diagnosis.rules)
    assert mentions(done.stdout, "streamconv layouts hf-llama > fixed.toml")
    assert_fixed(trained(), diagnosis, 1)


def test_the_right_model_raises_no_alarm_and_says_what_stays_open():
    done = command(*by_perplexity(trained()))
    assert done.returncode == 0
    assert mentions(done.stdout, "hidden_act", "gelu_new")
    diagnosis = streamconv.sample("hf", text="text.txt", diagnose=True).diagnosis
    assert (diagnosis.verdict, diagnosis.mistakes) == ("none better", [])


def test_a_gain_that_only_late_tokens_have_is_no_mistake():
    """As a larger theta has, past the length that a model was trained on."""
    right, early, late = np.full(200, 2.0), np.full(200, 1.5), np.append(np.full(64, 2.0), np.full(136, 1.0))
    judge, (right, early, late) = (
        PerplexityMetric(np.arange(201), VOCAB),
        (Score(x.mean(), x) for x in (right, early, late)),
    )
    assert (judge.is_clearly_better(early, right), judge.is_clearly_better(late, right)) == (True, False)


def test_an_untrained_model_cannot_be_judged_by_perplexity():
    done = command(*by_perplexity(hf_model("llama", max_position_embeddings=128), MINUS_ONE))
    assert done.returncode == 0
    assert streamconv.sample("hf", text="text.txt", diagnose=True).diagnosis.verdict == "cannot judge"
    with refusal(ReadOptionError, "text.txt", "11", "32"):
        streamconv.sample("hf", text=write("text.txt", "Too short.").name, diagnose=True)


def test_a_model_that_knows_only_how_common_tokens_are_cannot_be_judged():
    model = hf_model("gpt2", n_positions=128, tie_word_embeddings=False).requires_grad_(False)
    model.transformer.ln_f.weight.zero_()
    model.lm_head.weight.zero_()[13:15] = 3 * model.transformer.ln_f.bias  # a and b
    by_perplexity(model)
    result = streamconv.sample("hf", text=write("text.txt", "abbab" * 10), diagnose=True)
    assert (round(result.perplexity), result.diagnosis.verdict) == (2, "cannot judge")


def test_the_alternatives_share_their_reads(monkeypatch):
    by_perplexity(trained())
    sharers, multiply = [], Scheduler._multiply

    def counting(self, products):
        sharers.extend([len(products)] if products[0].name == "lm_head.weight" else [])
        multiply(self, products)

    monkeypatch.setattr(Scheduler, "_multiply", counting)
    diagnosis = streamconv.sample("hf", text="text.txt", diagnose=True).diagnosis
    assert max(sharers) == len(diagnosis.alternatives) + 1 > 10


@pytest.mark.parametrize("name", registry.builtin_names())
def test_a_printed_rule_is_the_rule(name):
    layout = registry.builtin(name)
    lines = [f'architecture = "{layout.architecture.name}"', "[tensors]", *map(line_of, layout.all_rules)]
    assert toml_format.parse("\n".join(lines).encode(), name).all_rules == layout.all_rules
