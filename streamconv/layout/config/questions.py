"""The one error for all that stops a config from being built: the keys that nothing read, and the missing values."""

from collections.abc import Sequence

from streamconv.core.config import PLACEHOLDER, Config
from streamconv.errors import ConfigError
from streamconv.layout.config.unread_keys import UNSTATED, UnreadKey
from streamconv.layout.schema import Layout
from streamconv.support.text import command_line, set_arguments


def require_answered(layout: Layout, config: Config, unread: Sequence[UnreadKey]) -> None:
    """Raise if there are unread keys, or if a value that the layout asks for is missing."""
    require_all_read(layout, config, unread)
    config.require(*config.hints)


def require_all_read(layout: Layout, config: Config, unread: Sequence[UnreadKey]) -> None:
    """Raise if there are unread keys. The error asks for the missing values too, so that one more run is enough."""
    if not unread:
        return
    cause = (
        f"the config sets keys that may change the model's outputs, and that the {layout.name} layout does not read:"
    )
    if all(key.origin is UNSTATED for key in unread):
        cause = (
            f"no config sets these keys, and the {layout.name} layout does not support the trainer's defaults for them:"
        )
    elif all(key.path in layout.requires for key in unread):
        cause = f"the config has values that the {layout.name} layout does not support:"
    details = [f"{key}: {key.hint}" if key.hint else str(key) for key in unread]
    answers = [key.answer for key in unread]
    if not all(answers):
        advice = (
            f"{layout.architecture.model_class} would ignore these settings, and may give different outputs. To write "
            "plain tensors without a config, add --from none."
        )
        raise ConfigError(config.where, cause, advice, details)

    for key in config.missing():
        if any(answer[-1].startswith(f"{key}=") for answer in answers):
            continue
        hint = f": {config.hints[key]}" if key in config.hints else ""
        details.append(f"{config.label(key)} is not set in any config{hint}")
        answers.append(set_arguments({key: PLACEHOLDER}))
    arguments = [argument for answer in dict.fromkeys(answers) for argument in answer]
    advice = "Check these keys against the training code. "
    if any(key.origin is UNSTATED for key in unread):
        advice = (
            f"Put the checkpoint's {layout.config_file} in the same folder as the weights, or pass that file or the "
            "base model's folder as --config. Otherwise, look up the values in the training code. "
        )
    if "--ignore-key" in arguments:
        advice += "Use --ignore-key only for a key that does not affect the model's outputs. "
    raise ConfigError(config.where, cause, f"{advice}Then add {command_line(arguments)}", details, arguments)
