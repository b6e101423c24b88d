"""Where Megatron's settings are found, and that nothing but --set overrules them."""

import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, DestinationError
from streamconv.formats.discovery.run_table import RunError
from tests.support.megatron_files import save_legacy
from tests.support.megatron_runs import train
from tests.support.models import VOCAB
from tests.support.outputs import assert_logits
from tests.support.plain import document, refusal, swap, write
from tests.support.tokenizer_oracle import train_sentencepiece

STEP = Path("run/iter_0000500")


def its_config():
    streamconv.convert("run", "reference")
    return document("reference/config.json")


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("llama", {"rope_theta": 123.0}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0, "layer_types": None}),
        ("mixtral", {"num_experts_per_tok": 1}),
    ],
)
def test_a_given_config_may_not_contradict_the_arguments(member, change):
    expected = train(member=member)
    config = its_config()
    streamconv.convert("run", "out", config=config)
    assert_logits(expected[:, :VOCAB])
    with refusal(ConfigError, "--set") as caught:
        streamconv.convert("run", "other", config=config | change)
    assert caught.value.arguments[1].partition("=")[0] in change


def test_set_overrules_them():
    train()
    streamconv.convert("run", "out", config=its_config() | {"rope_theta": 123.0}, set={"rope_theta": 123.0})
    assert document("out/config.json")["rope_theta"] == 123


def test_a_copy_that_lost_the_arguments_is_refused():
    train(release=16)
    config = its_config()
    (STEP / "common.pt").unlink()
    with refusal(RunError, "common.pt", "missing"):
        streamconv.convert("run", "out", config=config)


def test_arguments_inside_the_checkpoint_are_found_under_any_name():
    expected = train(member="mistral")
    shutil.copytree(STEP, "renamed", ignore=shutil.ignore_patterns("metadata.json"))
    streamconv.convert("renamed", "out")
    assert_logits(expected[:, :VOCAB])


def test_the_only_rank_may_be_copied_out_of_its_folder():
    expected = train(save_legacy)
    shutil.copytree(STEP / "mp_rank_00", "copy")
    streamconv.convert("copy", "out")
    assert_logits(expected[:, :VOCAB])


def test_a_run_is_not_converted_into_its_own_folder():
    train()
    with refusal(DestinationError, "run", "source"):
        streamconv.convert("run", "./run/", overwrite=True)
    assert not list(Path("run").glob("*.safetensors"))


def test_without_arguments_a_llamas_config_gets_no_window_and_interleaving_is_asked_for():
    expected = train()
    config = its_config()
    streamconv.convert("reference", "names", to="megatron")
    for path in Path("names").iterdir():
        if "safetensors" not in path.name:
            path.unlink()
    with refusal(MissingValuesError, "--set rotary_interleaved=VALUE", "--set layernorm_zero_centered_gamma=VALUE"):
        streamconv.convert("names", "out", config=config)
    answers = {"rotary_interleaved": False, "layernorm_zero_centered_gamma": False}
    streamconv.convert("names", "out", config=config, set=answers)
    assert_logits(expected[:, :VOCAB])


def test_swapped_rank_folders_are_refused():
    train(save_legacy, tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    swap(STEP / "mp_rank_00_000", STEP / "mp_rank_01_000")
    with refusal(RunError, "mp_rank_00_000", "mp_rank_01_000"):
        streamconv.convert("run", "out")


def test_the_tokens_that_megatrons_sentencepiece_tokenizer_appends_keep_their_rows():
    """They are <CLS>, <SEP>, <EOD>, <MASK> and <PAD>, since this file has its own first and last token."""
    model = write("words/tokenizer.model", train_sentencepiece(vocab_size=90, model_type="bpe"))
    pieces = len(sentencepiece.SentencePieceProcessor(str(model)))
    expected = train(tokenizer_type="SentencePieceTokenizer", vocab_size=None, legacy_tokenizer=True)
    streamconv.convert("run", "out", tokenizer="words")
    assert_logits(expected[:, : pieces + 5])
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.convert_ids_to_tokens([pieces, pieces + 2, pieces + 4]) == ["<CLS>", "<EOD>", "<PAD>"]
    assert tokenizer.eos_token_id == document("out/generation_config.json")["eos_token_id"] == pieces + 2
