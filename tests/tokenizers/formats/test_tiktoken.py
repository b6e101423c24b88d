"""A converted tiktoken table gives the ids that tiktoken gives."""

from pathlib import Path

import tiktoken

from tests.support.plain import noted, write
from tests.support.tokenizer_oracle import (
    choose,
    describe,
    in_both_versions,
    tiktoken_ranks,
    tiktoken_table,
    varied_texts,
    written,
)

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def test_a_tiktoken_table_gives_its_own_ids_and_llama_3s_special_tokens():
    ranks = tiktoken_ranks()
    first, rows = len(ranks), len(ranks) + 256
    write("in/tokenizer.model", tiktoken_table(ranks))
    old, new = choose(rows=rows), choose(rows=rows, rope_scaling={"rope_type": "llama3"})
    assert old.token_ids == {"bos_token_id": first, "eos_token_id": [first + 1, first + 9]}
    assert new.token_ids == {"bos_token_id": first, "eos_token_id": [first + 1, first + 8, first + 9]}
    assert choose(rows=rows, eos_token_id=first + 9).token_ids["eos_token_id"] == first + 9
    assert noted(old.notes, "tokenizer", "Llama 3", "special tokens")

    texts = varied_texts()
    original = tiktoken.Encoding("test", pat_str=LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens={})
    for loaded in in_both_versions([written(old, "3"), written(new, "3.1")], texts):
        assert loaded["ids"] == [[first, *original.encode(text)] for text in texts]
        assert loaded["decoded"] == texts
        assert (loaded["size"], loaded["bos"], loaded["eos"], loaded["unk"]) == (rows, first, first + 1, None)
    assert not Path("3/tokenizer.model").exists()
    shared = "<|start_header_id|><|end_header_id|><|eot_id|><|reserved_special_token_2|>"
    for folder, text, places in [
        ("3", shared + "<|reserved_special_token_250|>", [0, 6, 7, 9, 4, 255]),
        ("3.1", shared + "<|eom_id|><|python_tag|><|reserved_special_token_247|>", [0, 6, 7, 9, 5, 8, 10, 255]),
    ]:
        assert describe(folder, [text])["ids"] == [[first + place for place in places]]
