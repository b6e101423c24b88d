"""--reference, on files saved as the manual says and as people would."""

import json

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError, SourceError
from tests.support.classes import tiny
from tests.support.models import TOKENS, VOCAB, LinearGpt2
from tests.support.outputs import tensors
from tests.support.plain import command, mentions, noted, refusal
from tests.support.sampling import blocks_of, save_reference
from tests.support.sources import hf_model

BATCH = torch.randint(VOCAB, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = hf_model("llama", num_hidden_layers=3).requires_grad_(False)
    model.save_pretrained("hf")
    return model


def against(path="reference.pt", source="hf", **options):
    return streamconv.sample(source, reference=path, **options).reference


def test_a_users_own_module_matches_without_a_tokenizer():
    module = LinearGpt2()
    torch.save(module.state_dict(), "model.pt")
    save_reference(module, module.blocks, TOKENS, logits_of=lambda out: out)
    result = streamconv.sample("model.pt", reference="reference.pt", set={"n_head": 6})
    assert (result.passed, result.perplexity, result.continuation) == (True, None, "")
    assert list(result.reference.errors) == ["layer 0", "layer 1", "the logits"]
    assert not streamconv.sample("model.pt", reference="reference.pt", set={"n_head": 3}).passed


def test_the_first_layer_that_differs_is_named(model):
    expected = model(BATCH).logits
    model.model.layers[1].mlp.down_proj.weight *= 1.01
    save_reference(model, blocks_of(model), BATCH)
    done = command("sample", "hf", "--reference", "reference.pt")
    assert (done.returncode, done.stderr) == (1, "")
    assert mentions(done.stdout, "reference.pt", "layer 1")
    found = json.loads(command("sample", "hf", "--reference", "reference.pt", "--json").stdout)["reference"]
    theirs = model(BATCH).logits
    relative = ((expected - theirs).norm(dim=-1) / theirs.norm(dim=-1)).square().mean().sqrt()
    assert found["errors"]["the logits"] == pytest.approx(relative.item(), rel=1e-2)
    assert found["largest_difference"] == pytest.approx((expected - theirs).abs().max().item(), rel=1e-2)


FORMS = {
    "transformers' hidden states": lambda out: {"input_ids": BATCH, **out, "past_key_values": None},
    "no batch axis": lambda out: {"ids": BATCH[0].int(), "logits": out.logits[0]},
    "tokens first": lambda out: {"ids": BATCH, "logits": out.logits.transpose(0, 1)},
    "only the last token's logits": lambda out: {"ids": BATCH, "logits": out.logits[:, -1:]},
    "those without their axis": lambda out: {"ids": BATCH, "logits": out.logits[:, -1]},
    "a padded vocabulary": lambda out: {"ids": BATCH, "logits": torch.nn.functional.pad(out.logits, (0, 28), value=9)},
    "float64": lambda out: {"tokens": BATCH, "logits": out.logits.double()},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_a_reference_may_take(model, form):
    torch.save(FORMS[form](model(BATCH, output_hidden_states=True)), "reference.pt")
    found = against()
    assert (found.matches, found.dtype, len(found.errors)) == (True, "float32", 5 if "hidden" in form else 1)
    assert not against(set={"rope_theta": 100.0}).matches


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_tolerance_suits_the_dtype_even_if_the_logits_were_widened(model, dtype):
    model.to(getattr(torch, dtype)).save_pretrained("hf")
    save_file({"ids": BATCH, "logits": model(BATCH).logits.float()}, "reference.safetensors")
    result = streamconv.sample("hf", reference="reference.safetensors")
    assert (result.passed, result.reference.dtype) == (True, dtype)
    assert result.reference.errors["the logits"] > 1e-4
    assert noted(result.notes, "sampling", dtype, "float32")
    assert not against("reference.safetensors", set={"hidden_act": "relu"}).matches


def test_in_16_bits_a_token_that_went_to_other_experts_does_not_decide(model):
    logits = model(BATCH).logits
    logits[0, 3] *= -1
    for dtype, matches in [(torch.bfloat16, True), (torch.float32, False)]:
        torch.save({"ids": BATCH, "logits": logits.to(dtype)}, "reference.pt")
        assert against().matches == matches


def test_rounded_weights_are_given_as_a_possible_cause(model):
    save_reference(model, [], BATCH)
    streamconv.convert("hf", "out", dtype="bf16")
    result = streamconv.sample("out", reference="reference.pt")
    assert not result.passed
    assert noted(result.notes, "sampling", "weights", "bfloat16")


def test_a_model_that_computes_nan_differs(model):
    save_reference(model, blocks_of(model), BATCH)
    state = tensors("hf")
    state["model.layers.2.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(state, "hf/model.safetensors")
    assert against().first_different == "layer 2"


@pytest.mark.parametrize(
    ("changes", "kind", "names"),
    [
        ({"logits": None, "output": torch.ones(3)}, SourceError, ["logits", "output"]),
        ({"ids": BATCH.float()}, SourceError, ["ids", "float32"]),
        ({"ids": BATCH + 50}, SourceError, ["vocabulary", "100"]),
        ({"ids": BATCH - 50}, SourceError, ["vocabulary", "100"]),
        ({"ids": torch.zeros(1, 5000, dtype=torch.long)}, SourceError, ["5,000", "4,096"]),
        ({"ids": BATCH[:, :5]}, SourceError, ["[3, 12, 100]", "[3, 5,"]),
        ({"attention_mask": BATCH > 20}, SourceError, ["attention_mask"]),
        ({"logits": torch.ones(3, 12, 5000)}, SourceError, ["5,000", "100"]),
        ({"logits": torch.ones(3, 12, 2)}, SourceError, ["logits", "2", "100"]),
        ({"logits": torch.full((3, 12, 100), torch.nan)}, DataError, ["NaN"]),
        ({"layers": [torch.ones(3, 12, 48)] * 4}, SourceError, ["layers.3"]),
    ],
)
def test_a_reference_that_cannot_be_of_this_model_is_refused(model, changes, kind, names):
    torch.save({"ids": BATCH, "logits": model(BATCH).logits} | changes, "reference.pt")
    with refusal(kind, "reference.pt", *names):
        against()


def test_another_architecture_is_compared_through_transformers():
    model = tiny("Gemma2ForCausalLM").requires_grad_(False)
    model.save_pretrained("hf")
    save_reference(model, model.model.layers, BATCH % 90)
    assert against().matches
    model.model.layers[0].mlp.up_proj.weight *= -1
    save_reference(model, model.model.layers, BATCH % 90)
    assert against().first_different == "layer 0"
