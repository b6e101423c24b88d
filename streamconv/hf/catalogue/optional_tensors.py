"""Which tensors a model can do without, and which stored ones it ignores."""

import re
from collections.abc import Collection, Mapping

from streamconv.core.names import skeleton
from streamconv.core.views import Shape
from streamconv.hf.catalogue.class_specs import ClassSpec, to_originals
from streamconv.hf.catalogue.key_mapper import KeyMapper
from streamconv.hf.catalogue.reader import type_of_class
from streamconv.hf.quirks import COMPUTED_TABLES, TRAINING_ONLY, UNUSED_MODULES

# Tensors that some version of transformers, or of a trainer, stored though they are computed.
BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|(original_)?inv_freq|(cos|sin)_cached|freqs_(cis|cos|sin)|masked_bias"
    r"|causal_mask|_float_tensor|num_batches_tracked|relative_position_index|_extra_state|(en|de)coder\.version)$"
)
_MASK = re.compile(r"(^|\.)(attn|attention|crossattention)\.bias$")
_MASK_AXES = 4
_SIDE_OUTPUT = re.compile(r"(^|\.)(pooler|contact_head)\.")  # many published folders lack these modules
_MEMBER = re.compile(r"(?<![^.])[0-9]+(?=\.)")
_DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class OptionalTensors:
    """Tells which absent and extra tensors are no fault. `present` are the names in memory of those that are stored."""

    def __init__(self, spec: ClassSpec, mapper: KeyMapper, present: Collection[str]) -> None:
        self._spec = spec
        self._mapper = mapper
        self._parts = list(spec.parts())
        self._tables = self._patterns_in(COMPUTED_TABLES)
        self._unused = self._patterns_in(UNUSED_MODULES)
        self._may_be_tied = {copy for copy, _, _ in spec.ties}
        possible = {copy: original for copy, original, holds in spec.ties if holds is not False}
        certain = {copy for copy, original, holds in spec.ties if holds or (holds is None and original not in present)}
        self.ties = to_originals({copy: original for copy, original in possible.items() if copy in certain})
        groups: dict[str, set[str]] = {}
        for copy, original in to_originals(possible).items():
            groups.setdefault(original, set()).add(copy)
        self._filled: set[str] = set()  # by a tensor that is tied to them
        for original, copies in groups.items():
            if any(name in present for name in (original, *copies)):
                self._filled |= {original, *copies}
            elif spec.has_tensor(original):
                self._filled |= copies  # naming the original is enough

    def _patterns_in(self, table: Mapping[str, str]) -> list[str]:
        """The table's patterns for the model and for those inside it, each confined to its own part."""
        return [
            f"^{re.escape(path)}.*{pattern}"
            for path, part in self._parts
            for pattern, model_types in table.items()
            if type_of_class(part.name) in model_types.split()
        ]

    def _loads_into(self, patterns: list[str], name: str) -> bool:
        key_target = self._mapper.map_key(name) if patterns else None
        return key_target is not None and any(re.search(pattern, key_target.targets[0]) for pattern in patterns)

    def may_lack(self, name: str) -> bool:
        """Whether the model computes the same without this tensor, given by its name in memory."""
        if name in self._filled or BUFFER.search(name):
            return True
        if any(re.search(pattern, name) for pattern in (*self._tables, *self._unused)):
            return True
        folded = skeleton(name)
        for path, part in self._parts:
            removed = [
                f"{module}.{rest}" for module, submodel in part.entry.submodels.items() for rest in submodel.without
            ]
            spared = [skeleton(path) + rest for rest in (*part.entry.shared, *removed)]
            if folded in spared or (folded.endswith("*") and any(rest.startswith(folded[:-1]) for rest in spared)):
                return True
            if name not in self._may_be_tied and any(re.search(pattern, name) for pattern in part.entry.may_lack):
                return True
        return False

    def is_spare(self, name: str) -> bool:
        """Whether no forward pass needs it for its main output, as with a pooler."""
        return bool(_SIDE_OUTPUT.search(name) or TRAINING_ONLY.search(name))

    def is_computed(self, name: str, shape: Shape) -> bool:
        """Whether a stored tensor is a buffer, not a weight."""
        if BUFFER.search(name) or (_MASK.search(name) and len(shape) == _MASK_AXES):
            return True
        ending = ".".join(skeleton(self._mapper.renamed(name)).split(".")[-2:])
        return any(ending in part.entry.buffers for _, part in self._parts)

    def is_computed_table(self, name: str) -> bool:
        """Whether the class loads this stored tensor, and would compute it if it were absent."""
        return self._loads_into(self._tables, name)

    def is_unused(self, name: str) -> bool:
        """Whether the class loads this stored tensor into a module that never runs."""
        return self._loads_into(self._unused, name)

    def is_ignored(self, name: str) -> bool:
        """Whether the class declares that it ignores this stored tensor."""
        renamed = self._mapper.renamed(name)
        patterns = [pattern for _, part in self._parts for pattern in part.entry.ignores]
        return any(re.search(pattern, renamed[:400]) for pattern in patterns)

    def is_draft_layer(self, name: str) -> bool:
        """Whether it is in a layer for multi-token prediction, which the config counts apart from the others."""
        if name.startswith("mtp."):
            return self.is_ignored(name)
        member = _MEMBER.search(name)
        if member is None or len(member[0]) > 9:
            return False
        for _, part in self._parts:
            for prefix in ("", "text_config."):
                layers = part.value(f"{prefix}num_hidden_layers")
                for key in _DRAFT_LAYER_KEYS:
                    drafts = part.value(prefix + key)
                    if type(layers) is int and type(drafts) is int and 0 <= int(member[0]) - layers < drafts:
                        return True
        return False

    def is_in_body(self, name: str) -> bool:
        """Whether a stored tensor for which the class has no place is in one of its layers, or is a bias."""
        renamed = self._mapper.renamed(name)
        for spelling in (renamed, self._mapper.shifted(renamed)):
            member = _MEMBER.search(spelling)
            if member and self._spec.has_module(f"{spelling[: member.start()]}0"):
                return True
            module, _, last = spelling.rpartition(".")
            if last in ("weight", "bias") and self._spec.has_tensor(f"{module}.weight"):
                return True
        return False
