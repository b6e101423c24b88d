"""A source's names without the wrappers that compiling and parallel training put in them."""

from streamconv.formats.torch.state_dicts import unwrapped
from streamconv.model.libraries import Library
from streamconv.model.source import Source

_SHIELD = "\0"  # makes `module` another word, while wrappers are taken out


def without_wrappers(source: Source, library: Library | None, *, trusted: bool) -> dict[str, str]:
    """Each name, and what it is without wrappers.

    Inside a name, `module` may be a wrapper's or the model's own. Unless a check will tell, a library's files keep it.
    """
    stored = {name: name if source.renaming else source.checkpoint.wrapped.get(name, name) for name in source.tensors}
    if trusted or library is None:
        plain = unwrapped(source.tensors)
    else:
        shielded = {name: _shield_inner_modules(as_stored) for name, as_stored in stored.items()}
        unshielded = unwrapped(shielded.values())
        plain = {name: unshielded[own].replace(_SHIELD, "") for name, own in shielded.items()}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in source.tensors}


def _shield_inner_modules(name: str) -> str:
    parts = name.split(".")
    start = next((n for n, part in enumerate(parts) if part not in ("module", "_orig_mod")), len(parts))
    return ".".join([*parts[:start], *(part + _SHIELD if part == "module" else part for part in parts[start:])])
