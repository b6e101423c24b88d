"""A folder from which torchtitan starts training."""

from streamconv.outputs.dcp.trainer import Setup, Trainer

TORCHTITAN = Trainer(
    name="torchtitan",
    is_for=lambda layout: layout.has_rule("layers.{i}.feed_forward.w13.weight"),
    set_up=lambda *_: Setup(),
)
