"""Megatron's `torch_dist` folder."""

from streamconv.outputs.dcp.trainer import Setup, Trainer

MEGATRON = Trainer(
    name="Megatron",
    is_for=lambda layout: layout.has_rule("embedding.word_embeddings.weight"),
    set_up=lambda *_: Setup(),
    subfolder="release/",
)
