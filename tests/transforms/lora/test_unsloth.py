"""What Unsloth adds to an adapter: its records, and its order of the experts' columns."""

import pytest
import torch

import streamconv
from streamconv.errors import ConfigError
from tests.support.adapters import adapt, rewrite_tensors, set_in_config
from tests.support.classes import logits, reloaded, tiny
from tests.support.plain import refusal

PEFTS, GROUPED = "rank_major", "grouped_by_expert"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def saved(name="Glm4MoeForCausalLM", **settings):
    model = tiny(name)
    model.save_pretrained("base")
    return adapt(model, **{"target_modules": ["q_proj"], "target_parameters": EXPERTS} | settings)


def assert_merges(adapted):
    streamconv.convert("base", "out", lora="adapter")
    torch.testing.assert_close(logits(reloaded(type(adapted).__name__, "out")), logits(adapted), atol=2e-4, rtol=2e-4)


def record(gate_up, down):
    layouts = {"gate_up_proj": gate_up, "down_proj": down}
    parameters = {name: {"lora_B_layout": layout, "num_experts": 4} for name, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"lora_A_layout": GROUPED, "parameters": parameters}}


def group(ending, flat):
    """Give each expert a run of the columns, in the factors whose keys end so."""

    def grouped(b):
        by_expert = b.unflatten(1, (-1, 4)).mT.contiguous()
        return by_expert.flatten(1) if flat else by_expert

    rewrite_tensors(lambda tensors: {key: grouped(t) if key.endswith(ending) else t for key, t in tensors.items()})


GATE_UP, DOWN = "experts.base_layer.lora_B.weight", "experts.lora_B.weight"


@pytest.mark.parametrize(
    ("at_the_top", "in_the_mapping", "grouped", "flat"),
    [
        ({"lora_B_layout": PEFTS} | record(PEFTS, PEFTS), record(PEFTS, PEFTS), (), True),
        ({}, record(PEFTS, PEFTS), (), True),
        ({"lora_B_layout": GROUPED}, {}, (GATE_UP, DOWN), True),
        ({}, record(GROUPED, GROUPED), (GATE_UP, DOWN), False),
        (record(GROUPED, PEFTS), {}, (GATE_UP,), True),
    ],
)
def test_each_recorded_order(at_the_top, in_the_mapping, grouped, flat):
    adapted = saved()
    group(grouped, flat)
    set_in_config(auto_mapping={"unsloth_fixed": True} | in_the_mapping, **at_the_top)
    assert_merges(adapted)


@pytest.mark.parametrize(
    "marks",
    [
        {},
        record("mixed", PEFTS),
        record(GROUPED, PEFTS) | {"lora_B_layout": PEFTS},
        {"lora_B_layout": "novel"},
        {"lora_B_layout": PEFTS, "unsloth_fused_expert_lora": {"lora_A_layout": PEFTS}},
    ],
)
def test_an_order_that_is_not_known_is_refused(marks):
    saved()
    set_in_config(auto_mapping={"unsloth_fixed": True}, **marks)
    with refusal(ConfigError, "_layout") as caught:
        streamconv.plan("base", lora="adapter", ignore_key=["lora_B_layout", "unsloth_fused_expert_lora"])
    assert "--ignore-key" not in str(caught.value)


def test_an_adapter_without_experts_needs_no_order():
    adapted = saved(target_parameters=["shared_experts.down_proj.weight"])
    set_in_config(auto_mapping={"unsloth_fixed": True}, unsloth_training_method="qlora")
    assert_merges(adapted)


def test_dense_layers_that_are_listed_as_parameters_beside_the_experts():
    dense = ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.shared_experts.down_proj"]
    parameters = [*EXPERTS, *(f"{name}.weight" for name in dense)]
    adapted = saved(target_parameters=parameters, rank_pattern={rf"{dense[0]}(\.weight)?": 2})
    set_in_config(target_modules=["experts.down_proj", "gate_up_proj", "q_proj"], **record(PEFTS, PEFTS))
    assert_merges(adapted)
