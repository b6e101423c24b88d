"""RoPE's keys, checked against what transformers 4 and 5 compute from them."""

import copy
import random

import pytest

from streamconv.architectures.rope_config import effective_rope, portable_rope, with_rope_settings
from tests.support import rope_oracle
from tests.support.plain import document, write
from tests.support.transformers_4 import in_transformers_4

SPECIAL = ["llama", "gpt_neox", "phi3", "phi", "olmo2", "gemma3", "modernbert", "llava", "llama4_text"]
OTHERS = ["qwen2", "mistral", "falcon", "gemma2", "cohere", "granite", "stablelm", "glm4", "deepseek_v3", "gpt_oss"]
NO_SPELLING_IN_4 = {"olmo2": ("yarn", "llama3", "longrope"), "llama4_text": ("linear", "dynamic", "yarn", "longrope")}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def in_4(verb, request):
    write("request.json", request)
    in_transformers_4(rope_oracle.__name__, verb, "request.json", "answer.json")
    return document("answer.json")


def assert_same_frequencies(in_four, in_five, label):
    assert in_five, label
    for path, read in in_five.items():
        assert read["frequencies"].keys() == in_four[path]["frequencies"].keys(), label
        for layer, expected in read["frequencies"].items():
            assert in_four[path]["frequencies"][layer] == pytest.approx(expected, rel=1e-3), label


def test_5_computes_what_it_did_and_4_computes_the_same():
    model_types = SPECIAL + random.Random(0).sample(OTHERS, 4)
    saved_by_4 = {f"{label} by 4": saved for label, saved in in_4("save", model_types).items()}
    before = rope_oracle.save_all(model_types) | saved_by_4
    assert {label.split()[0] for label in before} == set(model_types)
    after = {label: portable_rope(saved) for label, saved in before.items()}
    five_before, five_after = rope_oracle.read_all(before), rope_oracle.read_all(after)
    four = in_4("read", after)
    for label in before:
        model_type, setting, *_ = label.split()
        if model_type == "olmo2" and setting in ("linear", "dynamic") and label not in saved_by_4:
            five_before[label][""]["parameters"]["type"] = setting  # 4.57 takes only this old name of rope_type
        assert five_after[label] == five_before[label], label
        assert isinstance(four[label], dict), (label, four[label])
        assert portable_rope(after[label]) == after[label], label
        if setting not in NO_SPELLING_IN_4.get(model_type, ()):
            assert_same_frequencies(four[label], five_after[label], label)


def after_set(config, changes):
    config = copy.deepcopy(portable_rope(config))
    for path, value in changes.items():
        *parents, key = path.split(".")
        table = config
        for parent in parents:
            table = table.setdefault(parent, {})
        table[key] = value
    return with_rope_settings(config, changes)


def test_what_is_set_in_any_spelling_is_what_both_versions_compute():
    def llama(**parameters):
        return {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5} | parameters}

    def neox(theta):
        return {"model_type": "gpt_neox", "rope_parameters": {"rope_theta": theta, "partial_rotary_factor": 0.5}}

    def gemma(factor, local):
        full = {"rope_type": "linear", "factor": factor, "rope_theta": 2e6}
        tables = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": local}}
        return {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "rope_parameters": tables}}

    classic = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": YARN}
    linear, doubled = {"rope_type": "linear", "factor": 2.0}, llama(**YARN | {"factor": 8.0})
    cases = [
        (llama(**YARN), {"rope_parameters.factor": 8.0}, doubled),
        (llama(**YARN), {"rope_scaling.factor": 8.0}, doubled),
        (classic, {"rope_parameters.factor": 8.0}, doubled),
        (llama(**YARN), {"rope_theta": 7e4}, llama(**YARN, rope_theta=7e4)),
        (classic | llama(rope_type="default"), {"rope_parameters.rope_theta": 7e4}, llama(**YARN, rope_theta=7e4)),
        (llama(**YARN), {"rope_scaling": None}, llama()),
        (llama(**YARN), {"rope_scaling": linear}, llama(**linear)),
        (llama(**YARN), {"rope_parameters": linear}, llama(**linear)),
        (llama(**linear, type="linear"), {"rope_scaling.type": "dynamic"}, llama(rope_type="dynamic", factor=2.0)),
        (neox(5e5), {"rope_theta": 7e4}, neox(7e4)),
        (neox(5e5), {"rotary_emb_base": 7e4}, neox(7e4)),
        (gemma(2.0, 5e3), {"text_config.rope_scaling.factor": 4.0}, gemma(4.0, 5e3)),
        (gemma(2.0, 5e3), {"text_config.rope_parameters.full_attention.factor": 4.0}, gemma(4.0, 5e3)),
        (gemma(2.0, 5e3), {"text_config.rope_local_base_freq": 7e3}, gemma(2.0, 7e3)),
    ]
    results = {str(number): after_set(config, changes) for number, (config, changes, _) in enumerate(cases)}
    four = in_4("read", results)
    for number, (_, changes, wanted) in enumerate(cases):
        expected = rope_oracle.read(wanted)
        assert_same_frequencies(rope_oracle.read(results[str(number)]), expected, changes)
        assert_same_frequencies(four[str(number)], expected, changes)


def test_a_scaling_table_beside_the_parameters_is_kept():
    config = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": YARN, "rope_theta": 1e6}
    assert portable_rope(config) == config
    assert effective_rope(config) == {"rope_scaling": YARN, "rope_theta": 1e6}


def test_a_llama_config_gains_two_keys_at_its_end():
    config = {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}, "vocab_size": 8}
    assert list(portable_rope(config).items()) == [*config.items(), ("rope_theta", 5e5), ("rope_scaling", None)]


def test_overrides_for_single_layers_are_not_taken_for_configs():
    config = {"per_layer_config": {"0": {"rope_parameters": {"rope_theta": 5e5}}}}
    assert portable_rope(config) == config


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_theta": 1e3, "rope_parameters": YARN | {"rope_theta": 5e5, "partial_rotary_factor": 0.5}},
        {"rope_theta": 1e3, "rope_scaling": {"type": "linear", "factor": 2.0, "rope_theta": 5e5}},
        {"rope_theta": 1e3, "rope_scaling": {}, "rope_parameters": {"rope_type": "default"}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 256},
    ],
)
def test_the_effective_keys_say_what_5_computes(stated):
    config = {"model_type": "llama"} | stated
    effective = effective_rope(config)
    assert "rope_parameters" not in effective
    assert (effective["rope_scaling"] or {}).keys().isdisjoint({"rope_theta", "type", "partial_rotary_factor"})
    effective.pop("original_max_position_embeddings", None)
    assert_same_frequencies(rope_oracle.read(effective), rope_oracle.read(config), stated)
    assert effective_rope({"model_type": "llama"}) == {"model_type": "llama"}


def test_any_json_is_taken_without_an_error_and_is_not_changed():
    chance = random.Random(0)
    keys = ["rope_parameters", "rope_scaling", "rope_theta", "rope_type", "type", "factor", "full_attention"]
    keys += ["sliding_attention", "partial_rotary_factor", "text_config", "model_type", "max_position_embeddings"]
    keys += ["original_max_position_embeddings", "short_factor", "long_factor"]
    leaves = [None, True, 0, 2, 10**400, 0.5, "", "default", "longrope", "linear", "phi3", "gemma3_text", [], [{}], {}]

    def table(depth):
        chosen = chance.sample(keys, chance.randint(1, 7))
        return {key: table(depth - 1) if depth and chance.random() < 0.5 else chance.choice(leaves) for key in chosen}

    for _ in range(5000):
        config = table(chance.randint(0, 3)) | {"model_type": chance.choice(["phi3", "olmo", "modernbert", "x", []])}
        original = copy.deepcopy(config)
        paths = [".".join(chance.choices(keys[:10], k=chance.randint(1, 3))) for _ in range(4)]
        assert portable_rope(config).get("rope_parameters") == config.get("rope_parameters")
        assert "rope_parameters" not in effective_rope(config)
        assert with_rope_settings(config, paths).keys() >= config.keys()
        assert config == original
