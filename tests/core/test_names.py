from itertools import product
from random import Random

import pytest

from streamconv.core.names import Template, covered, fold


def test_a_template_matches_what_it_formats():
    template = Template("h.{i}.experts.{e}.w1")
    names = [template.format(at) for at in template.each({"i": 2, "e": 11})]
    assert names == [f"h.{i}.experts.{e}.w1" for i in range(2) for e in range(11)]
    assert template.match("h.1.experts.10.w1") == {"i": "1", "e": "10"}
    assert template.match("h.1.experts.10.w2") is template.match("h.x.experts.1.w1") is None


@pytest.mark.parametrize(
    ("pattern", "name", "covered"),
    [
        ("h.{i}.bias", "h.12.bias", True),
        ("h.{i}.bias", "h.0.mlp.fc.bias", False),
        ("*.{i}.bias", "a.b.3.bias", True),
        ("h.[01].?", "h.1.x", True),
        ("h.[01].?", "h.2.x", False),
        ("a+b", "aab", False),
    ],
)
def test_in_a_pattern_a_placeholder_is_a_number(pattern, name, covered):
    assert Template(pattern).covers(name) == covered


def test_layers_and_experts_fold():
    names = [f"h.{i}.experts.{e}.ln_1" for i, e in product([0, 1, 2, 7], range(4)) if (i, e) != (7, 3)]
    assert fold((name, "why") for name in [*names, "{odd}"]) == [
        "h.{0-2}.experts.{0-3}.ln_1: why",
        "h.7.experts.{0-2}.ln_1: why",
        "{odd}: why",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_folding_loses_and_invents_no_name(seed):
    def numbers(runs):
        spans = [run.split("-") for run in runs.strip("{}").split(",")]
        return [n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]

    points = Random(seed).sample(list(product(range(5), range(4))), 13)
    lines = fold((f"h.{i}.e.{e}", "") for i, e in points)
    unfolded = [point for line in lines for point in product(*map(numbers, line.split(".")[1::2]))]
    assert sorted(unfolded) == sorted(points)


def test_many_free_placeholders_do_not_multiply_the_time():
    """With backtracking, the mismatch would try each of the 10^18 ways to cut the name, and never end."""
    indices = [f"n{number}" for number in range(20)]
    template = Template(".".join(f"{{{index}}}" for index in indices) + ".weight", free=frozenset(indices))
    assert template.match("a." * 80 + "bias") is None
    assert template.match("a." * 21 + "weight") == dict.fromkeys(indices, "a") | {"n19": "a.a"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("h.{2-3}.w", ["h.2.w", "h.3.w"]),
        ("h.{2}.*", ["h.2.w"]),
        ("*{0,2-3}.w", ["h.0.w", "h.2.w", "h.3.w", "h.1.e.2.w"]),
        ("h.{1-999999999}.e.{2, 4}.w", ["h.1.e.2.w"]),
        ("h.{i}.e.{7}.w", []),
    ],
)
def test_a_pattern_takes_numbers_as_reports_print_them(pattern, expected):
    names = ["h.0.w", "h.2.w", "h.3.w", "h.12.w", "h.23.w", "h.1.e.2.w"]
    assert covered(pattern, names) == expected
    assert {name for line in fold((name, "") for name in expected) for name in covered(line, names)} == set(expected)
