import pytest

from streamconv.core.prefixes import find_prefix, plain_names, shared_first_module, strip_wrappers

OWN = {"embed.weight", "h.0.weight", "h.1.weight"}


@pytest.mark.parametrize("prefix", ["", "model.", "nets.0.student."])
def test_the_prefix_is_the_one_without_which_most_names_are_accepted(prefix):
    names = [*(prefix + name for name in OWN), "teacher.embed.weight", "step"]
    assert find_prefix(names, OWN.__contains__) == (prefix, 3)


def test_the_shortest_prefix_wins_a_draw_and_none_is_found_among_strangers():
    assert find_prefix(["ema.model.h.0.weight", "model.h.0.weight"], OWN.__contains__) == ("model.", 1)
    assert find_prefix(["a.b"], OWN.__contains__) == ("", 0)


def test_a_shared_first_module():
    assert shared_first_module(["net.a", "net.b.c"]) == "net"
    assert shared_first_module(["net.a", "head.b"]) is None


def test_module_is_a_wrapper_only_without_siblings_and_inside_a_name_only_when_asked():
    assert dict(strip_wrappers(["module._orig_mod.a._fsdp_wrapped_module.w"])).popitem()[1] == "a.w"
    assert list(strip_wrappers(["module.w", "head.w"]).values()) == ["module.w", "head.w"]
    assert list(strip_wrappers(["a.module.w"]).values()) == ["a.module.w"]
    assert list(strip_wrappers(["a.module.w"], inner=True).values()) == ["a.w"]


def test_plain_names_never_makes_two_names_one():
    assert list(plain_names(["_orig_mod.w", "w"]).values()) == ["_orig_mod.w", "w"]
