"""`layouts --draft`. Each drafted layout is judged by the logits of the model that it converts."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.drafting.disguise import rearranged_llama, renamed
from tests.support import frontier, stacked
from tests.support.models import HEADS, KV_HEADS, TOKENS, VOCAB, WIDTH, LinearGpt2, angles, meta_logits, meta_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import command, document, noted, refusal, write
from tests.support.sampling import blocks_of, letters_tokenizer, save_reference
from tests.support.sources import hf_model

IDS = torch.randint(VOCAB, (1, 16), generator=torch.Generator().manual_seed(0))
SETTINGS = {"num_attention_heads": HEADS, "rope_theta": 1e4, "rms_norm_eps": 1e-6}


def drafted(source="model.pt", **options):
    draft = streamconv.draft_layout(source, **options)
    write("mine.toml", draft.text)
    return draft


def assert_converts_to(expected, source="model.pt"):
    streamconv.convert(source, "out", from_="mine.toml", overwrite=True)
    assert_logits(expected if torch.is_tensor(expected) else expected(TOKENS).logits[0].detach())


def llama(**config):
    model = hf_model("llama", **config)
    save_reference(model, blocks_of(model), IDS)
    return model


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gpt2", {"activation_function": "relu"}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "intermediate_size": WIDTH}),
        ("llama", {"num_key_value_heads": HEADS, "hidden_act": "gelu", "num_hidden_layers": 1}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3}),
        (
            "qwen3_moe",
            {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
        ),
    ],
)
def test_a_reference_settles_a_model_that_has_no_config(architecture, config):
    model = hf_model(architecture, **config)
    torch.save(renamed(model.state_dict()), "model.pt")
    draft = drafted(reference=save_reference(model, blocks_of(model), IDS))
    assert (draft.architecture, draft.matches_reference) == (architecture, True)
    assert set(draft.guesses) <= {"max_position_embeddings"}
    assert_converts_to(model)


@pytest.mark.parametrize("model_type", frontier.MODEL_TYPES)
def test_every_other_architecture_with_its_config(model_type):
    frontier.tiny(model_type).save_pretrained("hf")
    save_file(renamed(tensors("hf")), "model.safetensors")
    model = frontier.tiny(model_type)
    draft = drafted(
        "model.safetensors", config="hf/config.json", reference=save_reference(model, blocks_of(model), IDS)
    )
    assert (draft.architecture, draft.matches_reference) == (model_type, True)
    streamconv.convert("model.safetensors", "out", from_="mine.toml")
    torch.testing.assert_close(frontier.loaded_logits("out"), frontier.logits_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_reference_settles_any_arrangement(seed):
    chance, model = random.Random(seed), llama()
    traits = chance.sample(["in by out", "minus one", "interleaved", "grouped", "odd square", "alternating"], 3)
    orders = {"qkv": chance.sample("qkv", 3), "mlp": chance.sample("gu", 2)}
    torch.save(rearranged_llama(model.state_dict(), HEADS, KV_HEADS, traits=traits, **orders), "model.pt")
    assert drafted(reference="reference.pt", set={"num_attention_heads": HEADS}).matches_reference
    assert_converts_to(model)


@pytest.mark.parametrize("wrapper", ["", "net."])
@pytest.mark.parametrize(("layers", "first"), [(3, 1), (3, 2), (11, 1)])
def test_an_nn_sequential_numbers_the_embedding_and_the_head_with_the_layers(wrapper, layers, first):
    model = llama(num_hidden_layers=layers)
    modules = [model.model.embed_tokens, *[torch.nn.Dropout()] * (first - 1), *model.model.layers, model.model.norm]
    state = torch.nn.Sequential(*modules, model.lm_head).state_dict(prefix=wrapper)
    torch.save(state, "model.pt")
    assert "the first layer" in drafted(set=SETTINGS).guesses
    assert_converts_to(model)
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), state)


@pytest.mark.parametrize(("architecture", "config"), [("gpt2", {}), ("mixtral", {"num_local_experts": 4})])
def test_layers_may_be_numbered_from_one(architecture, config):
    model = hf_model(architecture, **config)
    state = renamed(model.state_dict())
    torch.save({re.sub(r"units.(\d)", lambda n: f"block{int(n[1]) + 1}", k): t for k, t in state.items()}, "model.pt")
    draft = drafted(reference=save_reference(model, blocks_of(model), IDS))
    assert draft.matches_reference and "the first layer" not in draft.guesses
    assert_converts_to(model)


def test_a_layer_before_the_first_is_refused():
    state = renamed(llama().state_dict())
    torch.save(
        {name.replace("units.1", "units.2").replace("units.0", "units.1"): t for name, t in state.items()}, "1.pt"
    )
    drafted("1.pt", set=SETTINGS)
    torch.save(state, "0.pt")
    with refusal(streamconv.MismatchError, "unexpected", "units.0"):
        streamconv.convert("0.pt", "out", from_="mine.toml")


def test_names_that_say_nothing_are_settled_too():
    model, names = llama(num_key_value_heads=HEADS), {"q_proj": "x4", "k_proj": "x2", "v_proj": "x3", "o_proj": "x1"}
    state = {re.sub("[qkvo]_proj", lambda old: names[old[0]], name): t for name, t in model.state_dict().items()}
    save_file(renamed(state), "model.safetensors")
    assert drafted("model.safetensors", reference="reference.pt").matches_reference
    assert_converts_to(model, "model.safetensors")


def test_without_a_run_each_guess_is_marked_with_its_alternative():
    model = llama()
    torch.save(rearranged_llama(model.state_dict(), HEADS, KV_HEADS, mlp="ug"), "model.pt")
    draft = drafted(set=SETTINGS)
    assert (draft.perplexity, draft.matches_reference) == (None, None)
    assert draft.text.count("# GUESS:") == len(draft.guesses)
    assert {"the order of gate and up", "RoPE interleaving", "the order of q, k and v"} <= set(draft.guesses)
    assert SETTINGS.keys().isdisjoint(draft.guesses)
    streamconv.convert("model.pt", "out", from_="mine.toml")
    assert not torch.allclose(logits(), model(TOKENS).logits[0], atol=0.01)

    swapped = re.search(r'gate and up swapped.*\n#   (("[^"]+") = .*)', draft.text)
    write("mine.toml", re.sub(f"(?m)^{re.escape(swapped[2])} = .*", swapped[1], draft.text))
    assert_converts_to(model)


def test_converting_notes_the_guesses_that_are_left():
    torch.save(renamed(llama().state_dict()), "model.pt")
    draft = drafted(set=SETTINGS)
    assert sum("GUESS" in note for note in streamconv.plan("model.pt", from_="mine.toml").notes) == 1
    write("mine.toml", draft.text.replace("GUESS:", ""))
    assert not any("GUESS" in note for note in streamconv.plan("model.pt", from_="mine.toml").notes)


def test_names_that_tell_leave_no_guess():
    model, state = llama(), {}
    for name, tensor in rearranged_llama(model.state_dict(), HEADS, KV_HEADS, qkv="kvq", mlp="ug").items():
        state[name.replace("all", "to_kvq").replace("chan.a", "chan.up_gate")] = tensor
    torch.save(state, "model.pt")
    assert not [guess for guess in drafted(set=SETTINGS).guesses if guess.startswith("the order")]
    assert_converts_to(model)


@pytest.mark.parametrize("key", ["max_wavelength", "rope_max_wavelength"])
def test_theta_is_read_under_the_name_that_jax_and_keras_give_it(key):
    model = llama(rope_parameters={"rope_type": "default", "rope_theta": 700.0})
    torch.save({"model": renamed(model.state_dict()), "config": {key: 700}}, "model.pt")
    assert "rope_theta" not in drafted(set={"num_attention_heads": HEADS, "rms_norm_eps": 1e-6}).guesses
    assert_converts_to(model)


def test_the_checkpoints_own_config_is_read():
    state = meta_state()
    own = {name.replace("attention.", "sa.").replace("layers", "stack"): t for name, t in state.items()}
    torch.save({"net": own, "config": {"n_heads": HEADS, "rope_base": 500.0, "act": "silu"}}, "model.pt")
    save_file({"ids": TOKENS, "logits": meta_logits(state, theta=500.0)[None]}, "reference.safetensors")
    assert drafted(reference="reference.safetensors").matches_reference
    assert_converts_to(meta_logits(state, theta=500.0))


def test_a_config_key_that_may_matter_is_still_asked_about():
    torch.save({"model": renamed(llama().state_dict()), "config": {"logit_softcap": 30.0}}, "model.pt")
    assert any("logit_softcap" in note for note in drafted(set=SETTINGS).notes)
    with refusal(streamconv.ConfigError, "logit_softcap"):
        streamconv.convert("model.pt", "out", from_="mine.toml")


def test_stacked_layers_and_experts():
    state = stacked.stacked_state()
    stacked.save(state)
    assert drafted("in", set={"rope_theta": 1e4}).architecture == "mixtral"
    streamconv.convert("in", "out", from_="mine.toml", ignore_key="router*")
    assert_logits(stacked.stacked_logits(state))


def test_a_gpt2_without_some_biases_and_with_buffers():
    model = LinearGpt2(bias=False)
    state = {name.replace("blocks", "body"): tensor for name, tensor in model.state_dict().items()}
    state |= {f"body.{i}.attn.causal": torch.ones(1, 1, 16, 16).tril() for i in range(2)}
    torch.save(state | {"positions": torch.arange(16)}, "model.pt")
    assert drafted(set={"n_head": HEADS}).unmapped == []
    assert_converts_to(model())

    torch.save(state | {"body.0.attn.causal": torch.randn(1, 1, 16, 16)}, "model.pt")
    with refusal(streamconv.DataError, "body.0.attn.causal"):
        streamconv.convert("model.pt", "other", from_="mine.toml")


@pytest.mark.parametrize(("name", "has_positions"), [("omega", False), ("inv_freq", False), ("freqs_cis", True)])
def test_a_stored_rope_table_gives_theta_and_the_heads(name, has_positions):
    model = llama(rope_parameters={"rope_type": "default", "rope_theta": 3e4})
    table = angles(16, 3e4)[:, 0] if has_positions else model.model.rotary_emb.inv_freq
    torch.save(renamed(model.state_dict()) | {f"units.{i}.{name}": table for i in range(2)}, "model.pt")
    draft = drafted(set={"rms_norm_eps": 1e-6})
    assert (draft.architecture, draft.unmapped, "rope_theta" in draft.guesses) == ("llama", [], False)
    assert_converts_to(model)


def test_tables_of_sines_and_cosines_under_any_names():
    model, turns = llama(), angles(16, 1e4)[:, 0]
    torch.save(renamed(model.state_dict()) | {"re": turns.real.clone(), "im": turns.imag.clone()}, "model.pt")
    assert drafted(set={"rms_norm_eps": 1e-6}).unmapped == []
    assert_converts_to(model)


@pytest.mark.parametrize(("config", "fill"), [({}, 0.0), ({"vocab_size": VOCAB}, 0.5)])
def test_padding_is_cut_and_a_copy_of_the_embedding_is_tied(config, fill):
    model = llama(tie_word_embeddings=True)
    state = renamed(model.state_dict())
    state |= {name: torch.nn.functional.pad(state[name], (0, 0, 0, 28), value=fill) for name in ("table.w", "final.w")}
    torch.save({"model": state, "config": config}, "model.pt")
    assert ("vocab_size" in drafted(set=SETTINGS).guesses) == bool(fill)
    assert_converts_to(model)
    assert "lm_head.weight" not in tensors()


@pytest.mark.parametrize(
    ("ones", "mask"), [("seen", torch.ones(9, 9).tril()), ("hidden", torch.ones(9, 9).triu(1) > 0)]
)
def test_a_mask_is_described_as_it_is_stored(ones, mask):
    model = llama()
    torch.save(renamed(model.state_dict()) | {f"units.{n}.causal": mask.clone() for n in range(2)}, "model.pt")
    assert f'"units.{{i}}.causal" = {{ ones = "{ones}"' in drafted(set=SETTINGS).text
    assert_converts_to(model)


def test_sample_points_to_padding_that_a_layout_keeps():
    padded_llama()
    drafted(set=SETTINGS)
    letters_tokenizer("tokens/tokenizer.json")
    assert noted(
        streamconv.sample("model.pt", from_="mine.toml", tokenizer="tokens", tokens=0).notes, "sampling", "pad"
    )


def padded_llama(**saved):
    """Its code slices the logits, so the padding rows are as they were initialised."""
    model = llama()
    state = renamed(model.state_dict())
    state |= {name: torch.cat([state[name], torch.randn(28, WIDTH)]) for name in ("table.w", "final.w")}
    torch.save({"model": state, **saved}, "model.pt")
    return model


@pytest.mark.parametrize("options", [{"reference": "reference.pt"}, {"set": SETTINGS | {"vocab_size": VOCAB}}])
def test_a_reference_or_a_setting_cuts_padding_that_is_not_zero(options):
    model = padded_llama()
    assert "vocab_size" not in drafted(**options).guesses
    assert_converts_to(model)


def test_a_config_that_counts_the_padding_is_not_overruled_silently():
    model, size = padded_llama(config={"vocab_size": VOCAB + 28}), {"vocab_size": VOCAB}
    assert f"--set vocab_size={VOCAB}" in drafted(reference="reference.pt").outcome
    assert "--set" not in drafted(reference="reference.pt", set=size).outcome
    streamconv.convert("model.pt", "out", from_="mine.toml", set=size)
    assert_logits(model(TOKENS).logits[0].detach())


def test_an_unknown_activation_is_refused_with_the_choices():
    torch.save(renamed(llama().state_dict()), "model.pt")
    with refusal(streamconv.ConfigError, "hidden_act", "gelu_new", "relu2"):
        drafted(set={"hidden_act": "squared"})


def test_a_module_for_each_head_is_refused_with_a_rule_that_joins_them():
    model, state = llama(num_key_value_heads=HEADS), {}
    for name, tensor in model.state_dict().items():
        heads = enumerate(tensor.chunk(HEADS)) if re.search("[qkv]_proj", name) else ()
        state |= {name.replace("self_attn", f"sa.heads.{n}"): head.clone() for n, head in heads} or {name: tensor}
    torch.save(state, "heads.pt")
    with pytest.raises(streamconv.LayoutError) as caught:
        drafted("heads.pt")
    rule = re.search("`(.*)`", caught.value.advice)[1]
    rules = (rule.replace(".0.", f".{n}.").replace("[1,", f"[{n + 1},") for n in range(HEADS))
    write("join.toml", "\n".join(["[tensors]", *(each.replace("q_proj", "{kind}") for each in rules)]))
    streamconv.convert("heads.pt", "joined.safetensors", from_="join.toml")
    assert drafted("joined.safetensors", reference="reference.pt").matches_reference
    assert_converts_to(model, "joined.safetensors")


def test_a_reference_overrules_names_that_mislead():
    model = llama()
    state = {re.sub("[qo]_proj", lambda old: "qo"[old[0][0] == "q"], name): t for name, t in model.state_dict().items()}
    torch.save(renamed(state), "model.pt")
    assert drafted(set=SETTINGS, reference="reference.pt").matches_reference
    assert_converts_to(model)


def test_vague_config_keys_make_the_guesses_and_drop_is_recorded():
    model = llama()
    state = renamed(model.state_dict()) | {"probe.w": torch.ones(3, WIDTH)}
    torch.save({"model": state, "config": {"q_heads": HEADS, "ctx": 77, "norm_eps": 1e-6}}, "model.pt")
    assert {"num_attention_heads", "max_position_embeddings"} <= set(drafted(drop="probe.*").guesses)
    assert_converts_to(model)
    assert document("out/config.json")["max_position_embeddings"] == 77


def test_a_leading_axis_of_one_as_tensorflow_has():
    model = hf_model("gpt2", tie_word_embeddings=False)
    state = {name: t[None] if t.ndim == 2 and "wte" not in name else t for name, t in model.state_dict().items()}
    torch.save(renamed(state), "model.pt")
    drafted(set={"n_head": HEADS})
    assert_converts_to(model)


def test_a_head_does_not_pass_for_position_embeddings():
    names = {"model.": "transformer.", "embed_tokens": "wte", "layers": "h", "input_layernorm": "ln_1"}
    names |= {"post_attention_layernorm": "ln_2", "o_proj": "c_proj", "down_proj": "c_proj"}
    model = llama(num_key_value_heads=HEADS)
    torch.save(
        {re.sub("|".join(names), lambda old: names[old[0]], name): t for name, t in model.state_dict().items()},
        "model.pt",
    )
    assert drafted(set=SETTINGS).architecture == "llama"
    assert_converts_to(model)


@pytest.mark.parametrize("extra", [{"units.0.spare.w": WIDTH, "units.1.spare.w": WIDTH}, {"gain": 1}])
def test_a_weight_that_has_no_place_is_dropped_only_if_a_reference_shows_it_unused(extra):
    model = llama()
    torch.save(renamed(model.state_dict()) | {name: torch.ones(size) for name, size in extra.items()}, "model.pt")
    assert len(drafted(set=SETTINGS).unmapped) == 1
    with refusal(streamconv.MismatchError, "unexpected", "`drop`"):
        streamconv.convert("model.pt", "out", from_="mine.toml")
    assert drafted(set=SETTINGS, reference="reference.pt").unmapped == []
    assert_converts_to(model)


def test_a_reference_of_other_weights_settles_nothing():
    llama()
    torch.save(renamed(hf_model("llama").state_dict()), "model.pt")
    result = command("layouts", "--draft", "model.pt", "--reference", "reference.pt", "--json")
    draft = json.loads(result.stdout)
    assert (result.returncode, draft["matches_reference"]) == (1, False)
    assert {"the architecture", "num_attention_heads", "RoPE interleaving"} <= set(draft["guesses"])


def test_an_untrained_model_settles_nothing_by_its_perplexity():
    model = llama(max_position_embeddings=64)
    torch.save(renamed(model.state_dict()), "model.pt")
    letters_tokenizer("elsewhere/tokenizer.json")
    draft = drafted(set=SETTINGS, tokenizer="elsewhere")
    assert draft.perplexity > VOCAB / 2
    assert "RoPE interleaving" in draft.guesses
    assert_converts_to(model)


def test_the_command_prints_only_the_layout_and_nothing_uses_it_unasked():
    torch.save(renamed(llama().state_dict()), "private-name.pt")
    result = command("layouts", "--draft", "private-name.pt", "--set", f"num_attention_heads={HEADS}")
    assert result.stdout == streamconv.draft_layout("private-name.pt", set={"num_attention_heads": HEADS}).text
    assert "--from" in result.stderr
    assert "private-name" not in result.stdout
    Path("mine.toml").write_text(result.stdout, "utf-16")  # as PowerShell's > does
    assert streamconv.plan("private-name.pt").architecture is None
    assert streamconv.plan("private-name.pt", from_="mine.toml").architecture == "llama"
    assert command("layouts", "meta", "--set", "a=1").returncode == 2
    assert command("layouts", "meta", "--draft", "private-name.pt").returncode == 2


def test_a_name_stays_text():
    model = llama()
    state = {name.replace("units", 'u"\n[config]\\ \x7fé😀'): t for name, t in renamed(model.state_dict()).items()}
    torch.save(state, "model.pt")
    drafted(set=SETTINGS)
    assert_converts_to(model)


@pytest.mark.parametrize(
    ("edit", "names"),
    [
        (lambda name: None if ".n2." in name else name, ["missing", "layernorm"]),
        (lambda name: name.replace("units.1", "units.2"), ["units.0"]),
        (lambda name: name.replace("units.", "units.0"), ["units.00"]),
        (lambda name: None if "units" in name else name, ["--keep"]),
    ],
)
def test_tensors_that_make_no_model_are_refused(edit, names):
    torch.save({edit(name): t for name, t in renamed(llama().state_dict()).items() if edit(name)}, "model.pt")
    with refusal(streamconv.LayoutError, "model.pt", *names):
        streamconv.draft_layout("model.pt")


def test_a_model_of_another_kind_is_refused():
    layer = torch.nn.TransformerDecoderLayer(32, 4, 48)
    torch.save(torch.nn.TransformerDecoder(layer, 3).state_dict(), "model.pt")
    with refusal(streamconv.LayoutError, "model.pt"):
        streamconv.draft_layout("model.pt")
