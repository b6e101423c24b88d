"""A source's names without the wrappers that compiling and parallel training put in them."""

from collections.abc import Mapping

from streamconv.core.compact import Derived, is_identity
from streamconv.formats.torch.state_dicts import unwrapping
from streamconv.model.source import Source


def without_wrappers(source: Source, *, inner: bool = False) -> Mapping[str, str]:
    """Each name, and what it is without wrappers; or the names as they are, if two would become one."""
    plain = Derived(source.tensors, unwrapping(source.tensors, inner=inner))
    if is_identity(plain) or len(set(plain.values())) < len(plain):
        return Derived(source.tensors, lambda name: name)
    return dict(plain)
