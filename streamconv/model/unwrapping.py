"""A source's names without the wrappers that compiling and parallel training put in them."""

import sys
from collections.abc import Mapping

from streamconv.core.compact import Derived, is_identity
from streamconv.formats.torch.state_dicts import unwrapping
from streamconv.model.libraries import Library
from streamconv.model.source import Source

_SHIELD = "\0"  # makes `module` another word, while wrappers are taken out


def without_wrappers(source: Source, library: Library | None, *, trusted: bool) -> Mapping[str, str]:
    """Each name, and what it is without wrappers.

    Inside a name, `module` may be a wrapper's or the model's own. Unless a check will tell, a library's files keep it.
    """
    wrapped = {} if source.renaming else source.checkpoint.wrapped
    as_they_are = Derived(source.tensors, lambda name: name)
    if trusted or library is None:
        plain = Derived(source.tensors, unwrapping(source.tensors))
    else:
        shielded = Derived(source.tensors, lambda name: _shield_inner_modules(wrapped.get(name, name)))
        unwrap = unwrapping(shielded.values())
        plain = Derived(source.tensors, lambda name: sys.intern(unwrap(shielded[name]).replace(_SHIELD, "")))
    if is_identity(plain) or len(set(plain.values())) < len(plain):
        return as_they_are
    return dict(plain)


def _shield_inner_modules(name: str) -> str:
    parts = name.split(".")
    start = next((n for n, part in enumerate(parts) if part not in ("module", "_orig_mod")), len(parts))
    return ".".join([*parts[:start], *(part + _SHIELD if part == "module" else part for part in parts[start:])])
