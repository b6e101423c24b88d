"""Config values that follow from the shapes and from other values, for an architecture's `complete`."""

from streamconv.core.config import Basis, Config, Value
from streamconv.core.notes import Conflict


def derive(config: Config, problems: list[Conflict], key: str, size: float) -> Config:
    """Return the config with a size that the shapes give. Add a problem if it is not whole, or the config differs."""
    if size < 0 or size % 1:
        problems.append(
            config.conflict(
                f"the tensor shapes and the other config values imply {key} = {size:g}, which is impossible",
                key,
                kind="tensors",
            )
        )
    elif key in config and config[key] != size:
        problems.append(
            config.conflict(f"{config.describe(key)}, but the tensor shapes imply {size:g}", key, kind="tensors")
        )
    return config.with_defaults({key: Value(int(size), "the shapes", Basis.DERIVED)})
