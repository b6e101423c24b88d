"""Mistakes in a saved model, for --diagnose to find. Each changes a state dict or a config in place."""

from safetensors.torch import save_file

from tests.support.outputs import tensors
from tests.support.plain import document, write


def each(ending, change):
    return lambda state, config: state.update({name: change(t) for name, t in state.items() if name.endswith(ending)})


def swapped(one, other):
    def swap(state, config):
        for name in [name for name in state if one in name]:
            state[name], state[name.replace(one, other)] = state[name.replace(one, other)], state[name]

    return swap


def stating(**values):
    return lambda state, config: config.update(values)


def in_rope(**values):
    return lambda state, config: config["rope_parameters"].update(values)


def save_mistaken(model, *mistakes):
    model.save_pretrained("hf")
    state, config = tensors("hf"), document("hf/config.json")
    for mistake in mistakes:
        mistake(state, config)
    save_file({name: t.contiguous() for name, t in state.items()}, "hf/model.safetensors")
    write("hf/config.json", config)
