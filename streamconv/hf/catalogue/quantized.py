"""What quantizers do to names: a weight gets companions or another name, and experts get other modules."""

import re

from streamconv.hf.catalogue.assembly import Assembly
from streamconv.hf.catalogue.naming import Landing, Naming

_SUFFIX = re.compile(r"_(blocks|scales?|scale_inv|packed|zero_point|shape|g_idx)$")


class Quantization:
    def __init__(self, model: Assembly, naming: Naming) -> None:
        self._model = model
        self._naming = naming

    def land(self, name: str) -> Landing | None:
        """Where the weight goes that this tensor is, or is part of."""
        spellings = [name, _SUFFIX.sub("", name)]
        if ".weight." in name:  # as in `weight.quant_state.bitsandbytes__nf4`
            spellings.append(f"{name.partition('.weight.')[0]}.weight")
        elif not name.endswith(".bias"):
            spellings.append(f"{name.rpartition('.')[0]}.weight")
        return next(filter(None, map(self._naming.land, spellings)), None)

    def may_add(self, name: str) -> bool:
        """Whether a quantizer may have added it to one of the class's modules: a cache's scale, a bias of zeros."""
        if self._experts_of(name):
            return True
        if name.endswith(".weight"):
            return False
        module = self._naming.renamed(name).rpartition(".")[0]
        return self._model.has_module(module) or self._model.has_module(module.rpartition(".")[0])

    def rebuilt_modules(self, added: list[str]) -> tuple[str, ...]:
        """The modules of experts whose tensors a quantizer has replaced with its own, each with a final dot."""
        return tuple({f"{module}." for module in map(self._experts_of, added) if module})

    def _experts_of(self, name: str) -> str | None:
        before, found, _ = self._naming.renamed(name).partition(".experts.")
        return f"{before}.experts" if found and self._model.has_module(f"{before}.experts") else None
