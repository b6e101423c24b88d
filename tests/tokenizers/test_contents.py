"""The tokenizer files that we parse agree with the table of file roles."""

from streamconv.core.file_names import Role, role_of
from streamconv.tokenizers import contents


def test_the_table_of_roles_lists_the_files_that_we_parse():
    vocabularies = {contents.TOKENIZER_JSON, contents.VOCAB_JSON, contents.MERGES, contents.TOKENIZER_MODEL}
    settings = {contents.TOKENIZER_CONFIG, contents.SPECIAL_TOKENS, contents.ADDED_TOKENS}
    assert vocabularies <= set(contents.VOCABULARIES)
    assert {role_of(name) for name in settings} == {Role.TOKENIZER}
