"""Tokens past the end of the embedding. A model's own tokenizer may have some, for which it was never given rows.

Any others show that the tokenizer is another model's, or that rows which were trained have been lost.
"""

import json
from collections.abc import Mapping

from msgspec import Struct

from streamconv.core.files import Place
from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.storage.documents import read_document
from streamconv.support.text import listed
from streamconv.tokenizers import chat_templates, search
from streamconv.tokenizers.contents import ADDED_TOKENS, TOKENIZER_JSON, TokenizerFiles, Vocabulary
from streamconv.tokenizers.formats import hf_json
from streamconv.tokenizers.tokenizer_config import read_declared

_PUBLISHED_WITHOUT_A_ROW = ("<image_soft_token>",)  # by the text models of Gemma 3


class Provenance(Struct, frozen=True, kw_only=True):
    """What can show that a tokenizer is the model's own."""

    folder: Place  # the source's, which may have a tokenizer
    is_named: bool  # by the user, with --tokenizer


def check_size(
    found: TokenizerFiles, vocabulary: Vocabulary, roles: Mapping[str, str], rows: int, provenance: Provenance | None
) -> list[Note]:
    """Refuse tokens past the end of the embedding, unless they are spare ones. Those get a note."""
    if vocabulary.size <= rows:
        return []
    beyond = [token for token, number in vocabulary.ids.items() if number >= rows]
    needed = {token for role, token in roles.items() if role != "pad"}
    doubtful = set(beyond) - {roles.get("pad"), *_PUBLISHED_WITHOUT_A_ROW}
    if doubtful and provenance:
        doubtful -= _spare(doubtful, found, vocabulary, provenance)
    if lacking := [token for token in beyond if token in needed or token in doubtful]:
        cause = f"the tokenizer has {vocabulary.size:,} tokens, but the embedding has only {rows:,} rows"
        advice = "Pass the tokenizer that the model was trained with as --tokenizer, or use --tokenizer none."
        raise ConfigError(found.origin, f"{cause}, so these tokens have no embedding: {listed(lacking)}", advice)
    text = f"The embedding has only {rows:,} rows, so the model cannot take these tokens as input: {listed(beyond)}"
    return [Note("tokenizer", text)]


def _spare(tokens: set[str], found: TokenizerFiles, vocabulary: Vocabulary, provenance: Provenance) -> set[str]:
    """Those that the source's own tokenizer adds. If it has none, the special ones that no chat template writes."""
    own = search.in_folder(provenance.folder, gpt2=False)
    if own.usable:
        added = hf_json.read_added_tokens(own.files[TOKENIZER_JSON]) if TOKENIZER_JSON in own.files else set()
        added.update(read_document(own.files[ADDED_TOKENS]) if ADDED_TOKENS in own.files else ())
        settings = json.dumps(read_declared(own.files))  # transformers adds every token that these name
        return {token for token in tokens if token in added or json.dumps(token) in settings}
    if not provenance.is_named:
        return set()
    templates = chat_templates.read_templates(found.origin, found.files, read_declared(found.files)).values()
    return {token for token in tokens & vocabulary.special.keys() if not any(token in text for text in templates)}
