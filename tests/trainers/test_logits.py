"""Each architecture in each trainer's layout computes, once converted, what that trainer's forward pass computes."""

import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

import streamconv
from tests.support import megatron, titan
from tests.support.megatron_files import save_legacy, save_torch_dist
from tests.support.models import VOCAB
from tests.support.outputs import assert_logits
from tests.support.plain import document, write
from tests.support.transformers_4 import in_transformers_4

TP, PP, EP = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
VIRTUAL = PP | {"virtual_pipeline_model_parallel_size": 2}
LOCAL = {"transformer_impl": "local"}
TIED = {"untie_embeddings_and_output_weights": False}
INTERLEAVED = {"rotary_interleaved": True}
MINUS_ONE = {"layernorm_zero_centered_gamma": True}
WINDOW = megatron.FAMILY["mistral"]
# Before 0.18 the null tokenizer has one id more than its argument says.
OLDER = {"release": 12, "vocab_size": VOCAB - 1}


def from_megatron(save, member, folder, release=21, **changes):
    args = megatron.arguments(member, **changes)
    state = megatron.random_state(args)
    streamconv.convert(save(args, state, folder / "run", release=release), folder / "out")
    return megatron.forward(args, state)[:, :VOCAB]


def from_titan(generation, member, folder, **changes):
    model = titan.Model(generation, member, **changes)
    config = write(folder / "given.json", model.hf_config())
    streamconv.convert(titan.save_titan(model.state, folder / "run"), folder / "out", config=config)
    return model.forward()


def from_mistral(member, folder, **changes):
    model = titan.Model("mistral", member, **changes)
    streamconv.convert(titan.save_consolidated(model.state, model.params(), folder / "run"), folder / "out")
    return model.forward()


def megatron_cases():
    for form, save in {"torch_dist": partial(save_torch_dist, optimizer=False), "legacy": save_legacy}.items():
        variants = [(member, "engine", TP | PP) for member in megatron.FAMILY]
        variants += [(member, "local-older", TP | LOCAL | OLDER) for member in megatron.FAMILY]
        variants += [
            ("llama", "tied", TIED),
            ("llama", "tied-stages", TIED | TP | PP),
            ("llama", "ungrouped", TP | {"group_query_attention": False, "num_query_groups": 1}),
            ("llama", "biases", TP | INTERLEAVED | {"add_bias_linear": True}),
            ("llama", "scaled", {"use_rope_scaling": True, "rope_scaling_factor": 2.0}),
            ("qwen2", "interleaved-window", TP | INTERLEAVED | WINDOW),
            ("qwen3", "interleaved-window", TP | INTERLEAVED | WINDOW),
            ("qwen3", "minus-one-older", TP | INTERLEAVED | MINUS_ONE | OLDER),
            ("qwen3_moe", "minus-one", PP | MINUS_ONE | {"moe_layer_freq": 2}),
            ("mixtral", "minus-one-local", MINUS_ONE | LOCAL),
            ("qwen3", "more-ranks-than-groups", TP | {"num_query_groups": 1}),
            ("mixtral", "expert-ranks-window", EP | WINDOW),
            ("mixtral", "whole-experts", TP | EP | {"expert_tensor_parallel_size": 1}),
            ("qwen3_moe", "softmax-first", TP | PP | EP | {"moe_router_pre_softmax": True}),
            ("qwen3_moe", "every-other-layer", TP | PP | {"moe_layer_freq": 2}),
            ("qwen3_moe", "listed-layers", PP | EP | LOCAL | {"moe_layer_freq": [0, 1, 1, 1]}),
        ]
        if form == "legacy":
            variants += [
                ("llama", "virtual", TP | VIRTUAL | TIED),
                ("llama", "uneven", PP | {"decoder_first_pipeline_num_layers": 1}),
                ("mixtral", "virtual-grouped", TP | VIRTUAL | EP | {"moe_grouped_gemm": True}),
                ("mixtral", "older-grouped", TP | EP | LOCAL | OLDER | {"moe_use_legacy_grouped_gemm": True}),
            ]
        for member, name, changes in variants:
            yield f"{member}-{form}-{name}", partial(from_megatron, save, member, **changes)


CASES = dict(megatron_cases())
CASES["qwen3_moe-torch_dist-singleton"] = partial(
    from_megatron, partial(save_torch_dist, singleton=True), "qwen3_moe", moe_layer_freq=2, **TP
)
for generation in titan.GENERATIONS:
    for member in ("llama", "qwen3", "qwen3_moe"):
        CASES[f"{member}-titan-{generation}"] = partial(from_titan, generation, member)
    CASES[f"qwen3-titan-{generation}-tied"] = partial(from_titan, generation, "qwen3", tied=True)
for member in ("mistral", "mixtral"):
    CASES[f"{member}-consolidated"] = partial(from_mistral, member)
    CASES[f"{member}-consolidated-window"] = partial(from_mistral, member, window=4)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's output folder and its trainer's logits. Both versions of transformers read the one result."""

    @cache
    def convert(name):
        folder = tmp_path_factory.mktemp("case")
        return str(folder / "out"), CASES[name](folder)

    return convert


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_the_trainers(name, converted):
    folder, expected = converted(name)
    assert document(f"{folder}/config.json")["model_type"] == name.split("-")[0]
    assert_logits(expected, folder)


@pytest.mark.parametrize("name", ["qwen3_moe-torch_dist-engine", "mixtral-legacy-engine", "qwen3_moe-titan-0.4"])
def test_stacked_tensors_survive_small_tiles(name, tiny_tiles):
    assert_logits(CASES[name](Path()))


@pytest.mark.slow
def test_the_logits_are_the_same_on_transformers_4(converted):
    torch.save({name: converted(name) for name in CASES}, "expected.pt")
    in_transformers_4(__name__, "expected.pt")


if __name__ == "__main__":
    import transformers

    assert transformers.__version__.startswith("4.57.")
    for name, (folder, expected) in torch.load(sys.argv[1]).items():
        print(name)  # the last one printed is the one that failed
        assert_logits(expected, folder)
