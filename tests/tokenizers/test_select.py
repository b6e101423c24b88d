"""Tokenizers alone, without weights, checked against the libraries that trainers use."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import streamconv
from streamconv import StreamconvError
from streamconv.errors import ConfigError
from streamconv.tokenizers.select import Use
from tests.support.numpy_models import bare_tokenizer, random_llama
from tests.support.plain import contents, document, noted, refusal, slots, write
from tests.support.tokenizer_oracle import (
    AS_LLAMA,
    choose,
    describe,
    in_both_versions,
    tiktoken_ranks,
    tiktoken_table,
    train_sentencepiece,
    varied_texts,
    written,
)


def small_bpe(*special):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.add_special_tokens(list(special))
    return tokenizer.to_str()


def test_gpt2s_tokenizers_have_its_length_and_unknown_token():
    original = tokenizers.ByteLevelBPETokenizer()
    texts = varied_texts()
    original.train_from_iterator(texts, vocab_size=400, special_tokens=["<|endoftext|>"], show_progress=False)
    write("fast/tokenizer.json", original.to_str())
    Path("plain").mkdir()
    original.save_model("plain")
    options = {"model_type": "gpt2", "rows": 400, "n_positions": 64}
    folders = [written(choose(folder=name, **options), f"{name}-out", "gpt2") for name in ("fast", "plain")]
    folders.append(written(choose(folder="plain", rows=400), "llama-out"))
    described = in_both_versions(folders, texts)
    for loaded in described:
        assert loaded["ids"] == [original.encode(text).ids for text in texts]
        assert (loaded["size"], loaded["bos"], loaded["eos"]) == (400, 0, 0)
    assert [(loaded["length"], loaded["unk"]) for loaded in described[:2]] == [(64, 0), (64, 0)]


def llmc_tokenizer():
    tokens = [*(bytes([byte]) for byte in range(256)), b"at", b"cat", b"<|endoftext|>"]
    return slots(20240328, 2, 259, 258) + b"".join(bytes([len(token)]) + token for token in tokens)


def test_llmcs_file_wins_over_a_stray_sentencepiece_model():
    write("in/gpt2_tokenizer.bin", llmc_tokenizer())
    write("in/tokenizer.model", train_sentencepiece())
    loaded = describe(written(choose(model_type="gpt2", rows=259, n_positions=32), model_type="gpt2"), ["cat at"])
    assert (loaded["ids"], loaded["length"], loaded["unk"]) == ([[257, 32, 256]], 32, 258)
    assert not Path("out/tokenizer.model").exists()


def tied_merges():
    model = ModelProto.FromString(train_sentencepiece(model_type="bpe"))
    model.pieces[4].score = model.pieces[3].score
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: train_sentencepiece(model_type="word"), "word"),
        (lambda: train_sentencepiece(treat_whitespace_as_suffix=True), "▁"),
        (lambda: train_sentencepiece(normalization_rule_tsv=write("rules.tsv", "61 62\t63\n")), "normalization"),
        (tied_merges, "score"),
        (lambda: tiktoken_table({bytes([byte]): byte for byte in range(100)}), "356"),
    ],
)
def test_what_cannot_be_written_correctly_is_left_out_or_refused(make, named):
    write("in/tokenizer.model", make())
    chosen = choose(rows=200)
    assert (chosen.origin, chosen.files, len(chosen.notes)) == (None, [], 1)
    assert noted(chosen.notes, "tokenizer", named)
    with refusal(ConfigError, named):
        choose(rows=200, spec="in/tokenizer.model")


def test_another_models_tokenizer_is_not_taken_in_silence():
    write("in/tokenizer.model", train_sentencepiece())
    unasked, named = choose(rows=32000), choose(rows=32000, spec="in/tokenizer.model")
    assert (unasked.origin, unasked.files, unasked.token_ids) == (None, [], {})
    assert noted(unasked.notes, "tokenizer", "in/tokenizer.model", "32,000", "--tokenizer")
    assert named.token_ids == {"bos_token_id": 1, "eos_token_id": 2}
    assert noted(named.notes, "tokenizer", "in/tokenizer.model", "32,000")
    assert choose(rows=256).notes == []
    with refusal(ConfigError, "94", "64"):
        choose(rows=64)


def test_a_named_model_is_not_displaced_by_a_file_beside_it():
    write("other/tokenizer.json", small_bpe())
    write("other/tokenizer.model", train_sentencepiece())
    assert choose(spec="other/tokenizer.model").token_ids == {"bos_token_id": 1, "eos_token_id": 2}


def test_settings_beside_a_sentencepiece_model_decide_what_frames_a_text():
    model = train_sentencepiece(**AS_LLAMA)
    write("in/tokenizer.model", model)
    write("in/tokenizer_config.json", {"add_bos_token": False, "add_eos_token": True})
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(["a cat"], add_eos=True)
    assert describe(written(choose()), ["a cat"])["ids"] == expected


@pytest.mark.parametrize(("use", "model_type"), [(Use.FOREIGN, "llama"), (Use.JOINED, "t5"), (Use.JOINED, None)])
def test_a_model_file_is_only_copied_where_its_use_is_not_ours_to_say(use, model_type):
    write("in/tokenizer.model", b"anything")
    chosen = choose(use, model_type=model_type, rows=100)
    assert [(file.name, b"".join(file.blocks())) for file in chosen.files] == [("tokenizer.model", b"anything")]


def test_a_folders_own_tokenizer_is_copied_whatever_its_size():
    bare_tokenizer("in/tokenizer.json")
    for name in ("tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"):
        write(f"in/{name}", b"not even JSON")
    write("in/config.json", {"model_type": "llama"})
    chosen = choose(Use.OWN, rows=1)
    assert contents(written(chosen)) == contents("in")
    assert (chosen.token_ids, chosen.notes, chosen.replaces_own) == ({}, [], False)
    assert choose(Use.OWN, spec="none").replaces_own


def test_only_a_text_model_is_told_that_it_has_no_tokenizer():
    assert choose(Use.OWN, model_type="vit").notes == []
    assert choose(Use.FOREIGN).notes == []
    assert noted(choose(Use.OWN).notes, "tokenizer", "--tokenizer")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2"])
@pytest.mark.parametrize("extra", [[], ["<y>"]])
def test_fixing_a_folders_settings_keeps_transformers_5s_ids(model_type, extra):
    write("in/tokenizer.json", small_bpe("<s>"))
    write("in/config.json", {"model_type": model_type})
    saved = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "additional_special_tokens": ["<x>"]}
    write("in/tokenizer_config.json", saved | {"extra_special_tokens": extra})
    written(choose(Use.OWN, model_type=model_type), model_type=model_type)
    assert document("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    texts = ["ab<s>a", "<x>b<y>"]
    assert describe("out", texts) == describe("in", texts)


def test_a_pad_token_may_be_past_the_embedding_and_an_end_token_may_not():
    write("in/tokenizer.json", small_bpe("</s>", "<pad>"))
    chosen = choose(rows=4)
    assert chosen.token_ids == {"eos_token_id": 3}
    assert noted(chosen.notes, "tokenizer", "<pad>")
    with refusal(ConfigError, "5", "3", "</s>"):
        choose(rows=3)


@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken"])
def test_a_damaged_model_file_never_gives_a_traceback(kind):
    whole = train_sentencepiece(**AS_LLAMA) if kind == "sentencepiece" else tiktoken_table(tiktoken_ranks())
    rows = 400 if kind == "sentencepiece" else len(tiktoken_ranks()) + 256
    chance, refusals = random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        write("in/tokenizer.model", bytes(damaged))
        try:
            written(choose(rows=rows, spec="in"))
        except StreamconvError:
            refusals += 1
    assert refusals > 0
    for length in chance.sample(range(len(whole) - 20), 100):
        write("in/tokenizer.model", whole[:length])
        with refusal(ConfigError, "tokenizer.model"):
            choose(rows=rows, spec="in")
    write("in/tokenizer.model", "version https://git-lfs.github.com/spec/v1\n")
    with refusal(ConfigError, "Git LFS"):
        choose()


MEASURE = """
import re, sys
from streamconv.storage.local import LocalPlace
from streamconv.tokenizers.select import Use, choose_tokenizer

def status(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

before = status("VmRSS")
chosen = choose_tokenizer(LocalPlace("in"), None, Use.BUILT, model_type="llama", stated={}, rows=None, online=False)
assert sum(len(block) for file in chosen.files for block in file.blocks()) > 3_000_000
assert sys.modules.keys().isdisjoint({"sentencepiece", "google.protobuf", "tiktoken", "tokenizers"})
print(status("VmHWM") - before, chosen.memory)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken"])
@pytest.mark.slow
def test_a_real_sized_vocabulary_stays_within_the_memory_it_declares(kind):
    chance, letters = random.Random(0), " abcdefghijklmnopqrstuvwxyz"
    tokens = dict.fromkeys(letters)
    known = list(tokens)
    while len(tokens) < 128_000 - 256 + len(letters):
        token = chance.choice(known) + chance.choice(letters)
        if token not in tokens:
            tokens[token] = None
            known.append(token)
    if kind == "tiktoken":
        spelled = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *(token.encode() for token in tokens)])
        write("in/tokenizer.model", tiktoken_table({token: rank for rank, token in enumerate(spelled)}))
    else:
        model = ModelProto(trainer_spec={"model_type": "BPE"}, normalizer_spec={"name": "identity"})
        model.pieces.add(piece="<unk>", type="UNKNOWN")
        for rank, token in enumerate(tokens):
            model.pieces.add(piece=token.replace(" ", "▁"), score=-rank)
        write("in/tokenizer.model", model.SerializeToString())
    done = subprocess.run([sys.executable, "-c", MEASURE], capture_output=True, text=True, check=True)
    used, declared = map(int, done.stdout.split())
    assert used < declared < 60 * 2**20


@pytest.mark.parametrize(("size", "is_gpt2s"), [(50257, True), (50304, True), (50277, False), (50280, False)])
def test_gpt_neoxs_vocabulary_is_not_taken_for_gpt2s(size, is_gpt2s):
    chosen = choose(model_type="gpt2", rows=size, vocab_size=size)
    assert (chosen.default_ids.get("eos_token_id") == 50256) is chosen.is_default is is_gpt2s


@pytest.mark.parametrize("use", [Use.OWN, Use.BUILT])
@pytest.mark.parametrize(
    "spoil", [lambda text: text[: len(text) // 2], lambda text: "<html>Not Found</html>", lambda text: '{"model": {}}']
)
def test_a_damaged_tokenizer_json_is_refused(use, spoil):
    write("in/tokenizer.json", spoil(bare_tokenizer("in/tokenizer.json").to_str()))
    with refusal(ConfigError, "tokenizer.json"):
        choose(use, rows=100)


def test_a_tokenizer_brings_its_own_code():
    write("words/tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["tokenization_mine.Mine", None]}})
    write("words/tokenization_mine.py", 'from .pieces import cut\nvocab_files_names = {"vocab_file": "mine.words"}\n')
    for name in ("pieces.py", "mine.words", "train.py"):
        write(f"words/{name}", "")
    names = {file.name for file in choose(spec="words", rows=100).files}
    assert names == {"tokenizer_config.json", "tokenization_mine.py", "pieces.py", "mine.words"}
    Path("words/tokenization_mine.py").unlink()
    bare_tokenizer("words/tokenizer.json")
    assert "tokenizer.json" in {file.name for file in choose(spec="words", rows=100).files}


def test_a_byte_order_mark_is_not_copied_since_tokenizers_rejects_it():
    text = bare_tokenizer("in/tokenizer.json").to_str()
    write("in/tokenizer.json", f"\ufeff{text}")
    (copy,) = (file for file in choose(spec="in", rows=100).files if file.name == "tokenizer.json")
    assert b"".join(copy.blocks()) == text.encode()


def test_a_misspelled_file_name_is_not_looked_for_on_the_hub():
    source = random_llama()
    with refusal(ConfigError, "tokenizer.jsn", "--tokenizer") as caught:
        streamconv.plan(source, tokenizer="tokenizer.jsn")
    assert "login" not in caught.value.advice
