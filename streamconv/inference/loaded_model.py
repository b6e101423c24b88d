"""The known model that a source holds, its tokenizer, and the same source read in other ways."""

import json
from collections.abc import Iterator
from functools import cached_property

from streamconv.core.config import Basis
from streamconv.core.notes import Note, without_kind
from streamconv.core.tensors import Recipe
from streamconv.errors import StreamconvError
from streamconv.inference.diagnose.candidates import CandidateFix, edited, settings_of
from streamconv.inference.diagnose.rule_fixes import rule_fixes
from streamconv.inference.diagnose.value_fixes import value_fixes
from streamconv.inference.runner import require_runnable
from streamconv.inference.runtime.network import Network
from streamconv.layout import toml_format
from streamconv.layout.config.overrides import with_hf_keys
from streamconv.layout.config.questions import require_answered
from streamconv.layout.fused import unfused
from streamconv.layout.matcher import match
from streamconv.layout.schema import Layout, TensorRule
from streamconv.layout.toml_format import entry_of
from streamconv.model.model import Model
from streamconv.model.resolve import Purpose
from streamconv.outputs.model_tokenizer import GIVE_A_TOKENIZER, advising, runnable_tokenizer
from streamconv.transforms.pipeline import Pipeline


class LoadedModel:
    """A model that numpy can run, with its tokenizer. Making one raises what `convert` would raise about the model."""

    def __init__(self, pipeline: Pipeline, *, with_tokenizer: bool, layout: Layout | None = None) -> None:
        self._pipeline, self.options, self.sources = pipeline, pipeline.options, pipeline.opened.sources
        self.model = pipeline.model(Purpose.REARRANGE, layout=layout)
        assert self.model.layout is not None
        self.layout = self.model.layout
        require_answered(self.layout, self.model.config, self.model.unread)
        self.network = _network(self.model)
        self.notes = without_kind(self.model.all_notes, "names") + _on_assumed(self.model, self.layout)
        with advising(f"{GIVE_A_TOKENIZER} To check the model without a tokenizer, use --reference FILE alone."):
            self.tokenizer = runnable_tokenizer(self.model, self.options) if with_tokenizer else None
        if self.tokenizer:
            self.notes += self.tokenizer.notes

    @property
    def can_be_changed(self) -> bool:
        """Whether its layout and its config are the source's own, so that the source can be read with others."""
        return not self._pipeline.takes_a_class_apart

    @property
    def recipes(self) -> Iterator[Recipe]:
        """All that are held: the model's tensors, and the weights that were cut out of its fused ones."""
        yield from self.model.tensors.values()
        yield from (recipe for name, recipe in self.network.tensors.items() if name not in self.model.tensors)

    @cached_property
    def used_rules(self) -> list[TensorRule]:
        """Those that the source has tensors for, as the layout's file says them."""
        layout = self.layout
        used = {rule.stored for rule in match(layout, self.model.source.tensors).used_rules}
        return [rule for rule in layout.all_rules if rule.stored in used]

    def changes(self, *, with_fine: bool) -> list[CandidateFix]:
        layout, config = self.layout, self.model.config
        return rule_fixes(layout, self.used_rules, config) + value_fixes(layout, config, with_fine=with_fine)

    def changed(self, changes: list[CandidateFix]) -> Network | None:
        """The model as the edited layout and the added --set give it, or None if they do not fit the source."""
        if not changes:
            return self.network
        layout = self.layout
        rules = (edited(rule, changes) if rule in self.used_rules else rule for rule in layout.all_rules)
        table = layout.table | {"tensors": {rule.stored.text: entry_of(rule) for rule in rules}}
        settings, vocabulary = settings_of(changes), layout.keys.get("vocab_size")
        if vocabulary and vocabulary.from_tokenizer:  # so that the tokenizer is not parsed again to find the padding
            settings = {"vocab_size": self.model.config["vocab_size"]} | settings
        overrides = with_hf_keys(layout, self._pipeline.source.overrides)
        given = {path: value for path, value in overrides.items() if path.partition(".")[0] not in settings}
        try:
            edited_layout = toml_format.from_table(table, layout.name)
            assert isinstance(edited_layout, Layout)
            return _network(self._pipeline.model(Purpose.REARRANGE, layout=edited_layout, overrides=given | settings))
        except StreamconvError:
            return None


def _on_assumed(model: Model, layout: Layout) -> list[Note]:
    """The values that change the output and that nothing records, but for a Hugging Face config's own defaults."""
    config, fields = model.config, layout.architecture.fields
    assumed = (key for key, field in fields.items() if field.computes and config.basis(key) is Basis.ASSUMED)
    values = [f"{key} = {json.dumps(config[key])}" for key in assumed]
    return [Note("sampling", f"Assumed: {', '.join(values)}.")] if values and model.hf_config is None else []


def _network(model: Model) -> Network:
    """Its unfused weights, without the multi-token prediction layers, which only draft later tokens."""
    model = model.without_mtp()
    architecture, config = model.architecture, model.config
    assert architecture is not None
    weights = unfused(model.tensors, config, architecture)
    in_order = {name: weights[name] for name in architecture.weights_of(config) if name in weights}
    network = Network(architecture, config, in_order)
    require_runnable(network)
    return network
