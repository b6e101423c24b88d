"""A model card that would publish the paths of this machine is refused, and an ordinary one is not."""

import pytest

import streamconv
from streamconv.errors import ConfigError
from tests.support.plain import refusal, write
from tests.support.publishing import weights

pytestmark = pytest.mark.usefixtures("offline")

ORDINARY = """---
base_model: owner/name
license_link: https://example.org/data/LICENSE
widget:
- text: "[INST] Hello [/INST]</s>"
---
See [the paper](https://example.org/home/paper.pdf), post to `/v1/chat/completions`, and mount `/data/models`.
```sh
docker run -v ~/.cache/huggingface:/root/.cache/huggingface -v /data/models:/data image
```
"""


def plan_with(card, name="README.md"):
    weights("in/model.safetensors")
    write("in/config.json", {"architectures": ["Custom"]})
    write(f"in/{name}", card)
    return streamconv.plan("in", push_to_hub="tester/model")


def test_an_ordinary_card_is_accepted():
    assert "README.md" in plan_with(ORDINARY).names


@pytest.mark.parametrize(
    ("card", "line"),
    [
        ("---\nbase_model: /home/ann/base\n---\n", 2),
        ("---\r\ntags:\r\n- base_model:adapter:/ssd1/ann/base\r\n---\r\n", 3),
        ("---\nbase_model: C:\\models\\base\n---\n", 2),
        (ORDINARY + "A fine-tuned version of [/ssd1/ann/base](https://huggingface.co//ssd1/ann/base).", 11),
        ("Trained on `/home/ann/data`.", 1),
        ("Trained on /scratch/ann/data.", 1),
        ("```yaml\npath: /home/ann/data.jsonl\n```", 2),
    ],
)
@pytest.mark.parametrize("name", ["README.md", "extras/README.md"])
def test_a_local_path_is_refused_by_its_line(name, card, line):
    write("in/config.json", {})
    with refusal(ConfigError, "path") as caught:
        plan_with(card, name)
    assert caught.value.details == [f"{name}, line {line}"]


def test_a_card_must_be_utf_8():
    write("in/config.json", {})
    with refusal(ConfigError, "README.md", "UTF-8"):
        plan_with("café".encode("latin-1"))
