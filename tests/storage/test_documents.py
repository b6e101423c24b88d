"""What a config may cost is bounded, and ordinary configs are read as their libraries read them."""

import json
import tracemalloc

import pytest
import yaml

from streamconv.errors import ConfigError, ResourceError
from streamconv.memory import guard
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile
from streamconv.support import limits
from streamconv.support.text import MiB
from tests.support.plain import raised, write

ORDINARY = """
base: &base {lr: 3.0e-4, steps: 1_000, betas: &betas [0.9, 0.95], name: base}
other: &other {name: other, mask: 0x1f, quoted: "12", empty: , at: 2024-01-02, on: yes, "<<": text}
train:
  steps: 5
  <<: [*base, *other]
  again: *betas
  raw: !!binary aGk=
  text: !!str 7
  notes: |
    two
    lines
"""


def read(name, text):
    return read_document(LocalFile(str(write(name, text))))


def nest(first, following):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {following.replace('@', f'*a{n}')}\n" for n in range(60)
    )


def test_anchors_merge_keys_and_types_are_read_as_pyyaml_reads_them():
    assert repr(read("a.yaml", ORDINARY)) == repr(yaml.safe_load(ORDINARY))


def test_a_dump_of_objects_that_refer_to_their_parents_is_read():
    text = (
        "cfg: &top !!python/object:Config\n  width: 8\n  path: !!python/object/apply:Path [a]\n  child: {parent: *top}"
    )
    document = read("a.yaml", text)["cfg"]
    assert (document["width"], document["child"]) == (8, {"parent": "<*top>"})


def test_merging_the_same_keys_over_and_over_costs_nothing():
    assert read("a.yaml", nest("{x: 1}", "{<<: [@, @, @]}"))["a60"] == {"x": 1}


def test_a_very_long_number_in_yaml_is_text():
    assert read("a.yaml", "a: 1" + ":1" * 1000) == {"a": "1" + ":1" * 1000}


BEYOND_A_LIMIT = {
    "aliases.yaml": (nest("[x]", "[@, @]"), "keys and values"),
    "deep-aliases.yaml": (nest("[x]", "[[@]]"), "nesting"),
    "long-aliases.yaml": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "characters"),
    "merges.yaml": (f"a: &a {dict.fromkeys(range(200), 1)}\nb: {{<<: [{'*a,' * 200}]}}", "keys and values"),
    "deep.yaml": ("a: " + "[" * 200 + "]" * 200, "nesting"),
    "lists.yaml": (f"a: [{'[],' * 30_000}]", "keys and values"),
    "tags.yaml": ("".join(f"%TAG !t{n}! x\n" for n in range(2000)) + "---\na: 1", "%TAG directives"),
    "lists.json": (json.dumps({"a": [[]] * 30_000}), "keys and values"),
    "deep.json": ('{"a":' * 200 + "1" + "}" * 200, "nesting"),
    "key.toml": ("a" + ".a" * 40 + " = 1", "dotted key"),
    "quoted-key.toml": ("a" + ' . \'b\' . "\\"="' * 20 + " = 1", "dotted key"),
    "header.toml": ("[[a" + ".a" * 40 + "]]", "dotted key"),
    "inline-key.toml": ("a = {b" + ".b" * 40 + " = 1}", "dotted key"),
    "inline.toml": ("a = " + "{a = " * 120 + "1" + "}" * 120, "nesting"),
    "tables.toml": ("".join(f"[t{n}]\n" for n in range(2000)), "keys and values"),
    "number.toml": ("a = 0x" + "f" * 2000, "length of a number"),
}


@pytest.mark.parametrize("name", BEYOND_A_LIMIT)
def test_a_costly_document_is_refused_by_the_limit_that_it_passes(monkeypatch, name):
    monkeypatch.setattr(limits, "CONFIG_VALUES", 20_000)
    text, limit = BEYOND_A_LIMIT[name]
    with raised(ConfigError, name, "limit", limit):
        read(name, text)


@pytest.mark.parametrize(
    ("text", "named"),
    [("a: *b", "anchor"), ("a: &a {<<: *a}", "merge"), ("[a]: 1", "key"), ("a: 1\n---\nb: 1", "document")],
)
def test_invalid_yaml_is_refused_with_its_line(text, named):
    with raised(ConfigError, "YAML", "line", named):
        read("a.yaml", text)


def test_dots_in_strings_comments_and_numbers_are_no_keys():
    dots = "a." * 50
    text = f'# {dots}\n"{dots}" = \'{dots}\\\'\nb = """\n{dots}\\""""\nc = [{"0.5, " * 50}]'
    assert read("a.toml", text) == {dots: f"{dots}\\", "b": f'{dots}"', "c": [0.5] * 50}


def test_a_long_yaml_list_takes_little_more_memory_than_its_values():
    read("a.yaml", "a: 1")
    text = "files:\n" + "".join(f"- shard{n}.bin\n" for n in range(10_000))
    tracemalloc.start()
    try:
        assert len(read("a.yaml", text)["files"]) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 2 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_a_large_document_counts_toward_the_budget(name):
    text = json.dumps({"a": [{"b": "x" * 100}] * 20_000})
    with guard.limit_to(50 * MiB), raised(ResourceError, "--max-memory", name):
        read(name, text)
    with guard.limit_to(None):
        read(name, text)
        assert guard.taken_by_documents() > 10 * MiB
