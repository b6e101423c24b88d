"""Pairs of sources for `diff`, and checks of what it reports."""

import shutil

import pytest
import transformers
from safetensors.torch import save_file

import streamconv
from tests.support import classes
from tests.support.plain import document, write


def assert_figures(found, a, b):
    gaps = (a.double() - b.double()).abs()
    assert (found.differing, found.largest) == (gaps.count_nonzero(), gaps.max())
    assert gaps[found.at] == gaps.max()
    assert found.relative == pytest.approx(float(gaps.norm() / a.double().norm()), rel=1e-12)


UP = "model.layers.{}.mlp.up_proj.weight"


def edited(folder, name="b", weights=None, without=(), file="config.json", **values):
    """A copy of the folder with other weights or config values."""
    shutil.copytree(folder, name, dirs_exist_ok=True)
    config = document(f"{folder}/{file}") | values
    write(f"{name}/{file}", {key: value for key, value in config.items() if key not in without})
    if weights is not None:
        save_file({key: t.clone() for key, t in weights.items()}, f"{name}/model.safetensors", {"format": "pt"})
    return name


def saved(name, folder="a"):
    model = classes.tiny(name)
    model.save_pretrained(folder)
    return model


def resaved(folder, name):
    """The folder as transformers saves it, after loading it through the class that its config names."""
    getattr(transformers, document(f"{folder}/config.json")["architectures"][0]).from_pretrained(
        folder
    ).save_pretrained(name)
    return name


def mattering(found):
    return {key for key, change in found.config.items() if change.matters}


def assert_same(a, b, **options):
    found = streamconv.diff(a, b, **options)
    assert found.same, found
    assert found.tensors
    return found
