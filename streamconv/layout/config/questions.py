"""The one error for all that stops a config from being built: the keys that nothing read, and the missing values."""

import shlex
from collections.abc import Sequence

from streamconv.core.config import PLACEHOLDER, Config
from streamconv.errors import ConfigError
from streamconv.layout.config.unread_keys import UNSTATED, UnreadKey
from streamconv.layout.schema import Layout
from streamconv.support.text import set_arguments


def require_answered(layout: Layout, config: Config, unread: Sequence[UnreadKey]) -> None:
    """Raise if there are unread keys, or if a value that the layout asks for is missing."""
    require_all_read(layout, config, unread)
    config.require(*config.hints)


def require_all_read(layout: Layout, config: Config, unread: Sequence[UnreadKey]) -> None:
    """Raise if there are unread keys. The error asks for the missing values too, so that one more run is enough."""
    if not unread:
        return
    cause = f"its config sets keys that the {layout.name} layout does not read, and that may change what it computes:"
    if all(key.origin is UNSTATED for key in unread):
        cause = f"no config gives these keys, and by their defaults {layout.name} computes another kind of model:"
    elif all(key.path in layout.requires for key in unread):
        cause = f"its config has values with which {layout.name} computes another kind of model:"
    details = [f"{key}: {key.hint}" if key.hint else str(key) for key in unread]
    answers = [key.answer for key in unread]
    if not all(answers):
        advice = (
            f"Without them it would be another {layout.architecture.model_class}. --from none writes plain tensors."
        )
        raise ConfigError(config.where, cause, advice, details)

    for key in config.missing():
        if any(answer[-1].startswith(f"{key}=") for answer in answers):
            continue
        hint = f": {config.hints[key]}" if key in config.hints else ""
        details.append(f"No config gives {config.label(key)}{hint}")
        answers.append(set_arguments({key: PLACEHOLDER}))
    arguments = [argument for answer in dict.fromkeys(answers) for argument in answer]
    advice = "Check them against the trainer's code. "
    if any(key.origin is UNSTATED for key in unread):
        advice = (
            f"Put its {layout.config_file} in the same folder, give --config that file or its base's folder, or check "
            "the trainer's code. "
        )
    if "--ignore-key" in arguments:
        advice += "Ignore a key only if the model makes no use of it. "
    raise ConfigError(config.where, cause, f"{advice}Then give {shlex.join(arguments)}", details, arguments)
