"""An architecture is one table and one entry in the registry. These are made up here, and registered for one test."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, Architecture, Count, Field, WeightSpec
from streamconv.architectures.llama import LLAMA
from streamconv.core.config import TIED
from streamconv.inference.models.decoder import Decoder, unit_rms
from streamconv.inference.models.layers import attend
from streamconv.inference.runner import NoDecoderError
from tests.support import models
from tests.support.models import TOKENS, VOCAB, random
from tests.support.outputs import tensors
from tests.support.plain import document, noted, raised, refusal, write
from tests.support.sampling import letters_tokenizer, save_reference

# A family of its own, with none of GPT-2's or Llama's sizes or names: attention only, and learned positions.
TOY = Architecture(
    name="toy",
    model_class="ToyForCausalLM",
    decoder=f"{__name__}:ToyDecoder",
    embedding="tokens.weight",
    context_key="span",
    head_count="eyes",
    kv_head_count="eyes",
    query_width="dim",
    kv_width="dim",
    counts={"i": "depth"},
    fields={key: Field(Count) for key in ("vocab_size", "span", "dim", "depth")}
    | {"eyes": Field(Count, computes=True), TIED: Field(bool, transformers=True)},
    weights={
        "tokens.weight": WeightSpec(("vocab_size", "dim")),
        "places.weight": WeightSpec(("span", "dim")),
        "stack.{i}.ask.weight": WeightSpec(("dim", "dim"), role="query"),
        "stack.{i}.offer.weight": WeightSpec(("dim", "dim"), role="key"),
        "stack.{i}.tell.weight": WeightSpec(("dim", "dim"), role="value"),
        HEAD: WeightSpec(("vocab_size", "dim")),
    },
    complete=lambda config: (config, []),
)
TOY_LAYOUT = """
architecture = "toy"
[masks]
"b.{i}.tril" = { ones = "seen" }
[tensors]
"tok" = "tokens.weight"
"pos" = "places.weight"
"b.{i}.qkv" = { concat = ["stack.{i}.ask.weight", "stack.{i}.offer.weight", "stack.{i}.tell.weight"] }
"""
# A Llama whose MLP has no gate. transformers has it, and it names no forward pass here.
ARCEE = LLAMA.extend(
    "arcee",
    "ArceeForCausalLM",
    decoder=None,
    without=[name for name in LLAMA.weights if "gate_proj" in name],
)


class ToyDecoder(Decoder):
    def embedded(self):
        places = np.arange(self.start, self.start + len(self.ids))
        return super().embedded() + self.reader.rows(self.network.tensors["places.weight"], places)

    def layer(self, layer, hidden):
        heads = []
        for name in ("ask", "offer", "tell"):
            features = yield from self.linear(f"stack.{layer}.{name}", unit_rms(hidden, 1e-5))
            heads.append(features.reshape(len(hidden), self.settings["eyes"], -1))
        heads[0] /= heads[0].shape[2] ** 0.5
        attend(*heads, layer=layer, start=self.start, cache=self.cache, window=None)
        hidden += heads[0].reshape(hidden.shape)

    def final_norm(self, hidden):
        return hidden


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for architecture in (TOY, ARCEE):
        monkeypatch.setitem(ARCHITECTURES, architecture.name, architecture)


@pytest.fixture
def toy():
    """A checkpoint in the toy's own layout, and a reference from a forward pass in that layout's terms."""
    state = {"tok": random(VOCAB, 24), "pos": random(16, 24), "b.0.qkv": random(72, 24), "b.1.qkv": random(72, 24)}
    x = state["tok"][TOKENS[0]] + state["pos"][: TOKENS.shape[1]]
    for layer in range(2):
        qkv = F.rms_norm(x, (24,), eps=1e-5) @ state[f"b.{layer}.qkv"].T
        x = x + models.attend(*qkv.unflatten(1, (3, 4, -1)).unbind(1))
    save_file(state, "toy.safetensors")
    torch.save({"ids": TOKENS, "logits": (x @ state["tok"].T)[None]}, "reference.pt")
    write("toy.toml", TOY_LAYOUT)
    return state


def test_a_new_family_converts_and_runs(toy):
    streamconv.convert("toy.safetensors", "hf", from_="toy.toml", set={"eyes": 4})
    expected = {"model_type": "toy", "span": 16, "dim": 24, "depth": 2, "eyes": 4}
    assert document("hf/config.json").items() >= expected.items()
    assert torch.equal(tensors("hf")["stack.1.offer.weight"], toy["b.1.qkv"][24:48])
    assert streamconv.sample("hf", reference="reference.pt").reference.matches
    letters_tokenizer("letters/tokenizer.json")
    assert streamconv.sample("hf", tokenizer="letters", prompt="ab", tokens=3).perplexity > 1
    streamconv.convert("hf", "back", to="toy.toml")
    assert torch.equal(tensors("back")["b.0.tril"], torch.ones(16, 16).tril())


def test_a_new_family_is_diagnosed(toy):
    write("toy.toml", TOY_LAYOUT.replace("offer", "?").replace("tell", "offer").replace("?", "tell"))
    options = {"from_": "toy.toml", "reference": "reference.pt", "diagnose": True}
    diagnosis = streamconv.sample("toy.safetensors", set={"eyes": 2}, **options).diagnosis
    assert (diagnosis.rules, diagnosis.set) == ([TOY_LAYOUT.splitlines()[-1]], {"eyes": 4})


def test_a_member_does_not_inherit_a_forward_pass():
    with raised(TypeError, "decoder"):
        LLAMA.extend("x", "X")


@pytest.mark.parametrize("source", ["hf", "meta"])
def test_without_a_forward_pass_transformers_runs_it(source):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ArceeConfig(vocab_size=VOCAB, hidden_act="silu", bos_token_id=1, eos_token_id=2, **sizes)
    model = transformers.ArceeForCausalLM(config).eval()
    model.save_pretrained("hf")
    save_reference(model, [], TOKENS)
    streamconv.convert("hf", "meta", to="meta")
    result = streamconv.sample(source, reference="reference.pt")
    assert result.reference.matches
    assert noted(result.notes, "sampling", "transformers", "arcee")
    with refusal(NoDecoderError, "arcee"):
        streamconv.sample(source, reference="reference.pt", diagnose=True)
