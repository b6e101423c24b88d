"""One error asks for all that a config lacks, and ends with a command that gets through."""

import shlex

import pytest
import torch

from tests.support.models import HEADS, meta_logits, meta_state
from tests.support.outputs import assert_logits
from tests.support.plain import command, write
from tests.support.sources import FUSED_CONFIG, fused

ANSWERS = {"num_attention_heads": HEADS, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": "true"}


@pytest.mark.parametrize("config", ["", "residual_mode: x\nactivation: silu", f"n_heads: {HEADS}\nresidual_mode: x"])
def test_the_command_at_the_end_of_the_error_gets_through_at_once(config):
    state = meta_state()
    state["output.weight"] = state["tok_embeddings.weight"]
    write("my run/config.yaml", f"lr: 0.1\n{config}")
    torch.save({name: each for name, each in state.items() if name != "output.weight"}, "my run/model.pt")
    refusal = command("convert", "--dtype", "fp32", "--", "my run", "out")
    assert refusal.returncode == 1
    program, *arguments = shlex.split(refusal.stderr.splitlines()[-1])
    filled = [each.replace("VALUE", str(ANSWERS.get(each.partition("=")[0]))) for each in arguments]
    assert (program, command(*filled).returncode) == ("streamconv", 0)
    assert_logits(meta_logits(state))


def test_the_command_is_one_line_without_credentials():
    fused(config=FUSED_CONFIG + '"scale\\nof": 3')
    last = command("plan", "checkpoint", "--set", "generation_config.json:api_key=secret123").stderr.splitlines()[-1]
    assert last.split()[:3] == ["streamconv", "plan", "checkpoint"]
    assert "secret123" not in last
