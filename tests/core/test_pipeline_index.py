"""One reading of a pipeline's index serves the source and the model that --overwrite removes."""

import pytest

from streamconv.core.pipeline_index import inner_path, listed_folders
from streamconv.errors import ConfigError, SourceError
from streamconv.storage.local import LocalPlace
from tests.support.plain import refusal, write


@pytest.mark.parametrize(
    ("path", "inner"), [("unet", "unet"), ("./a//b/", "a/b"), ("a\\b", "a/b"), ("", ""), (".", "")]
)
def test_a_path_inside_the_folder_is_normalized(path, inner):
    assert inner_path(path) == inner


@pytest.mark.parametrize("path", ["..", "a/../b", "..\\a", "/a", "\\a", "C:a", "//host/share/a", "a\0", "a\n"])
def test_a_path_that_could_lead_out_is_not_inside(path):
    assert inner_path(path) is None


def test_only_a_library_and_a_class_make_a_component():
    entries = {"_class_name": "Pipeline", "unet": ["diffusers", "UNet"], "safety_checker": [None, None], "tags": []}
    write("in/model_index.json", entries)
    assert list(listed_folders(LocalPlace("in"))) == ["unet"]


def test_the_folder_itself_is_not_a_subfolder():
    write("in/modules.json", '[{"path": ""}, {"path": "1_Pooling"}]')
    assert list(listed_folders(LocalPlace("in"))) == ["1_Pooling"]


@pytest.mark.parametrize(
    ("text", "kind", "names"),
    [
        ("[", ConfigError, ["modules.json"]),
        ("[{}]", ConfigError, ["modules.json"]),
        ('[{"path": 1}]', ConfigError, ["modules.json"]),
        ('[{"path": "../a"}]', SourceError, ["modules.json", "../a"]),
    ],
)
def test_a_wrong_index_is_refused(text, kind, names):
    write("in/modules.json", text)
    with refusal(kind, *names):
        list(listed_folders(LocalPlace("in")))
