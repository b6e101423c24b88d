import json
import random

import msgspec
import pytest

from streamconv.formats import json_tables
from streamconv.formats.json_tables import entries_of

AWKWARD = ['},"', '","', "}, ", '\\"', "{", "é", "a"]


def in_blocks(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


@pytest.mark.parametrize("seed", range(20))
def test_batches_give_what_json_does_wherever_they_are_cut(seed, monkeypatch):
    choose = random.Random(seed)
    monkeypatch.setattr(json_tables, "_BATCH_BYTES", choose.randint(1, 60))

    def word():
        return "".join(choose.choices(AWKWARD, k=choose.randint(0, 4)))

    table = {f"{n}{word()}": {word(): {word(): word()}, "b": word()} for n in range(choose.randint(0, 60))}
    text = json.dumps(table, indent=choose.choice([None, 1]), ensure_ascii=False).encode()
    for last in (b"}", b'"'):
        assert list(entries_of(in_blocks(text, choose.randint(1, 200)), object, last)) == list(table.items())


@pytest.mark.parametrize("text", [b'{"a":{},"b":{},}', b'{"a":{},"b":{}', b'{"a":{},"b":{}}}', b'[{},"a"]', b""])
def test_what_is_no_object_is_an_error(text, monkeypatch):
    monkeypatch.setattr(json_tables, "_BATCH_BYTES", 1)
    with pytest.raises(msgspec.DecodeError):
        list(entries_of([text], object, b"}"))
