"""`sample` on a small Llama, against a forward pass that the tests write in numpy."""

import numpy as np
import pytest

import streamconv
from tests.support.numpy_models import (
    arrays,
    bare_tokenizer,
    edit_model,
    interleaved,
    llama_logits,
    random_llama,
    save_llama_reference,
)
from tests.support.plain import write


@pytest.fixture
def weights():
    """Norms are near one, so that attention moves the logits."""
    state = arrays(random_llama(scale=0.2))
    edit_model("hf", state | {name: 1 + array for name, array in state.items() if "norm" in name})
    return arrays("hf")


def test_the_perplexity_is_numpys(weights):
    text = "the river leaves the forest"
    ids = np.array(bare_tokenizer("hf/tokenizer.json").encode(text).ids)
    logits = llama_logits(weights, ids)[:-1]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
    found = streamconv.sample("hf", "a", tokens=2, text=write("text.txt", text))
    assert found.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4)


@pytest.mark.parametrize(("theta", "matches"), [(1e4, True), (5e5, False)])
def test_a_reference_matches_only_with_the_same_rope(weights, theta, matches):
    assert streamconv.sample("hf", reference=save_llama_reference(weights, theta=theta)).passed == matches


def test_diagnose_finds_queries_and_keys_in_metas_order(weights):
    wrong = {name: interleaved(array) for name, array in weights.items() if "q_proj" in name or "k_proj" in name}
    found = streamconv.sample(edit_model("hf", weights | wrong), reference=save_llama_reference(weights), diagnose=True)
    assert not found.passed
    assert [("q_proj" in rule, "k_proj" in rule) for rule in found.diagnosis.rules] == [(True, False), (False, True)]
