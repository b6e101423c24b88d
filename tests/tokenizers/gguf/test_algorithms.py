"""llama.cpp gives the ids of each kind of tokenizer's own library, or the tokenizer is refused."""

import pickle
import shutil
import unicodedata

import pytest
import sentencepiece
import tiktoken
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import LlamaTokenizer

import streamconv
from streamconv.errors import ConfigError
from streamconv.tokenizers.formats.hf_json import spell_bytes
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import (
    GENERIC,
    KIMI,
    LLAMA3,
    NAMED,
    QWEN2,
    TEXTS,
    byte_level,
    edit_json,
    in_libllama,
    saved,
    splitting,
    tiny_model,
    to_gguf,
    with_pieces,
)
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import noted, refusal, slots, write
from tests.support.tokenizer_oracle import corpus, describe, tiktoken_ranks, tiktoken_table

SCORES = "tokenizer.ggml.scores"
UNSPACED = [text for text in TEXTS if not text.startswith((" ", "▁"))]


def assert_same_ids(texts=TEXTS):
    assert in_libllama("in.gguf", texts=texts)[0]["ids"] == describe("in", texts)["ids"]


def test_nfc_gets_a_note_and_any_other_normalizer_is_refused():
    tokenizer = byte_level(splitting(QWEN2))
    tokenizer.normalizer = normalizers.NFC()
    assert noted(to_gguf(saved(tokenizer)), "tokenizer", "NFC")
    assert_same_ids([text for text in TEXTS if tokenizer.normalizer.normalize_str(text) == text])
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    saved(tokenizer)
    with refusal(ConfigError, "Lowercase"):
        to_gguf()


def test_a_prefix_space_is_refused_unless_the_class_or_the_user_removes_it():
    tokenizer = byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True))
    to_gguf(saved(tokenizer, settings=NAMED | {"tokenizer_class": "GPT2Tokenizer", "unk_token": None}))
    assert_same_ids()
    saved(tokenizer)
    with refusal(ConfigError, "--set tokenizer_config.json:add_prefix_space=false"):
        to_gguf()
    to_gguf(set={"tokenizer_config.json:add_prefix_space": False})


def test_ignore_merges_matters_only_for_a_token_that_merging_does_not_make():
    to_gguf(saved(byte_level(splitting(QWEN2), ignore_merges=True)))
    assert_same_ids()
    edit_json("in/tokenizer.json", lambda content: content["model"]["merges"].pop())
    with refusal(ConfigError, "ignore_merges", "qwen2"):
        to_gguf()


def test_a_repeated_merge_counts_at_its_last_place():
    saved(byte_level())
    edit_json("in/tokenizer.json", lambda content: content["model"]["merges"].extend(content["model"]["merges"][:30]))
    to_gguf()
    assert_same_ids()


def test_bytes_without_merges():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = splitting()
    to_gguf(saved(tokenizer, settings=GENERIC, rows=256))
    assert_same_ids()


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_json_with_merges_txt(name):
    byte_level().model.save(tiny_model())
    write("in/added_tokens.json", {"<|stop|>": 400, "<|turn|>": 401})
    roles = {"bos_token": None, "unk_token": None, "pad_token": None, "eos_token": "<|stop|>"}
    write("in/tokenizer_config.json", {"tokenizer_class": name} | roles)
    to_gguf()
    assert_same_ids([text for text in TEXTS if normalizers.NFC().normalize_str(text) == text])
    assert in_libllama("in.gguf")[0]["stops"] == [400]


def test_tiktoken():
    ranks = tiktoken_ranks()
    write("in/tokenizer.model", tiktoken_table(ranks))
    to_gguf(tiny_model(rows=len(ranks) + 256))
    encoding = tiktoken.Encoding("test", pat_str=LLAMA3, mergeable_ranks=ranks, special_tokens={})
    (answer,) = in_libllama("in.gguf")
    assert answer["ids"] == [[len(ranks), *encoding.encode(text)] for text in TEXTS]
    assert answer["stops"] == [len(ranks) + 1, len(ranks) + 9]


def test_kimis_table_takes_its_pattern_from_its_code_and_its_special_tokens_from_its_config():
    trained = byte_level(special=[]).get_vocab()
    spelled = {spell_bytes(bytes([byte])): byte for byte in range(256)}
    ranks = {bytes(map(spelled.get, token)): trained[token] for token in sorted(trained, key=trained.get)}
    named = {"[BOS]": 400, "[EOS]": 401, "<|turn|>": 405}
    entries = {number: {"content": token, "special": True} for token, number in named.items()}
    settings = {"auto_map": {"AutoTokenizer": ["kimi.Kimi", None]}, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    write("in/tokenizer_config.json", settings | {"added_tokens_decoder": entries})
    write("in/tiktoken.model", tiktoken_table(ranks))
    code = "".join(f'    r"""{each}""",\n' for each in KIMI)
    write("in/kimi.py", f'pat_str = "|".join([\n{code}])\n')
    to_gguf(tiny_model(rows=len(ranks) + 256))
    assert keys_of("in.gguf")["tokenizer.ggml.pre"] == "kimi-k2"
    encoding = tiktoken.Encoding("test", pat_str="|".join(KIMI), mergeable_ranks=ranks, special_tokens=named)
    texts = [text for text in TEXTS if not any(unicodedata.category(each)[0] == "M" for each in text)]
    (answer,) = in_libllama("in.gguf", texts=texts)
    assert answer["ids"] == [encoding.encode(text, allowed_special="all") for text in texts]
    assert answer["stops"] == [401]

    write("in/kimi.py", f'pat_str = "|".join([\n{code.replace("{1,3}", "")}])\n')
    with refusal(ConfigError, "tiktoken.model"):
        to_gguf()


def test_gemmas_runs_of_spaces_are_added_tokens_that_only_merging_gives():
    pieces = sentencepiece.SentencePieceProcessor(f"{with_pieces(add_dummy_prefix=False)}/tokenizer.model")
    to_gguf()
    streamconv.convert("in.gguf", "folder")
    tokenizer = Tokenizer.from_file("folder/tokenizer.json")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    runs = [token for token in map(pieces.id_to_piece, range(len(pieces))) if token.startswith("▁▁")]
    assert tokenizer.add_tokens([AddedToken(token, normalized=False) for token in [*runs, "banana"]]) > 1
    to_gguf(saved(tokenizer, settings=GENERIC))
    texts = [text for text in TEXTS if "▁" not in text]
    (answer,) = in_libllama("in.gguf", texts=texts)
    assert answer["ids"] == [tokenizer.encode(text).ids for text in texts]
    assert answer["decoded"] == texts


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False}, {"user_defined_symbols": ["\n", "1"]}, {"eos_id": -1}]
)
def test_sentencepiece(options):
    notes = to_gguf(with_pieces(**options))
    assert noted(notes, "tokenizer", "llama.cpp") == noted(notes, "tokenizer", "eos_token_id")
    assert bool(noted(notes, "tokenizer", "eos_token_id")) == ("eos_id" in options)
    pieces = sentencepiece.SentencePieceProcessor("in/tokenizer.model")
    (answer,) = in_libllama("in.gguf")
    assert answer["ids"] == pieces.encode(TEXTS, add_bos=True)
    assert answer["stops"] == [pieces.piece_to_id("<0xFF>" if "eos_id" in options else "</s>")]
    assert keys_of("in.gguf")[SCORES][: len(pieces)] == list(map(pieces.get_score, range(len(pieces))))


def test_llama2cs_vocabularies_remove_extra_spaces_and_get_a_note():
    assert noted(to_gguf(with_pieces(remove_extra_whitespaces=True)), "tokenizer", "repeated", "spaces")
    texts = [" ".join(text.replace("▁", "").split()) for text in TEXTS]
    pieces = sentencepiece.SentencePieceProcessor("in/tokenizer.model")
    assert in_libllama("in.gguf", texts=texts)[0]["ids"] == pieces.encode(texts, add_bos=True)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"byte_fallback": False}, ["byte fallback"]),
        ({"normalization_rule_name": "nmt_nfkc"}, ["Precompiled"]),
        ({"model_type": "unigram"}, ["Unigram"]),
        ({"user_defined_symbols": ["cat"]}, ["user-defined", "cat"]),
    ],
)
def test_sentencepiece_settings_that_llama_cpp_lacks(options, names):
    with_pieces(**options)
    with refusal(ConfigError, *names):
        to_gguf()


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepiece_from_tokenizer_json_alone(settings):
    LlamaTokenizer.from_pretrained(with_pieces("own"), add_bos_token=True, **settings).save_pretrained("in")
    adds_spaces = bool(noted(to_gguf(tiny_model()), "tokenizer", "space", "special token"))
    assert adds_spaces == ("add_prefix_space" not in settings)
    assert_same_ids(UNSPACED if adds_spaces else TEXTS)


def test_llama_2s_tokenizer_json_marks_spaces_by_its_normalizer():
    LlamaTokenizer.from_pretrained(with_pieces("own"), add_bos_token=True).save_pretrained("own")
    tokenizer = Tokenizer.from_file("own/tokenizer.json")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    assert not noted(to_gguf(saved(tokenizer, settings=GENERIC | {"eos_token": "</s>"})), "tokenizer", "llama.cpp")
    assert_same_ids([*TEXTS, "a</s>b <s> c"])


def test_a_word_that_was_added_to_sentencepiece_is_refused_and_markup_gets_a_note():
    tokenizer = LlamaTokenizer.from_pretrained(with_pieces("own"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained("in")
    assert noted(to_gguf(tiny_model()), "tokenizer", "space", "special token")
    tokenizer.add_tokens(["streamy"])
    tokenizer.save_pretrained("in")
    with refusal(ConfigError, "user-defined", "streamy"):
        to_gguf()


def test_a_tokenizer_model_gives_its_scores_only_if_it_agrees():
    LlamaTokenizer.from_pretrained(with_pieces("own")).save_pretrained("in")
    to_gguf("own")
    shutil.copy("own/tokenizer.model", tiny_model())
    to_gguf()
    for key in (SCORES, "tokenizer.ggml.token_type"):
        assert keys_of("in.gguf")[key] == keys_of("own.gguf")[key]
    with_pieces(vocab_size=380)
    to_gguf()
    assert_same_ids(UNSPACED)


def trained_with_metaspace():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator(corpus(), trainer)
    saved(tokenizer, settings=GENERIC | {"eos_token": "</s>"})
    edit_json("in/tokenizer.json", lambda content: content.update(added_tokens=content["added_tokens"][:2]))


def test_metaspace_bpe_that_the_tokenizers_package_trained():
    trained_with_metaspace()
    to_gguf()
    assert_same_ids(UNSPACED)
    edit_json("in/tokenizer.json", lambda content: content["model"]["merges"].pop())
    with refusal(ConfigError, "merge", "本語"):
        to_gguf()


def test_characters_have_their_ids_and_no_stop():
    texts = ["Naïve 山,\n\t🙂 \\n\\x41 \0\r", "山山 a"]
    characters = sorted(set(texts[0]))
    write("meta.pkl", pickle.dumps({"stoi": {character: n for n, character in enumerate(characters)}}))
    notes = to_gguf(tiny_model(rows=len(characters), eos_token_id=2), tokenizer="meta.pkl")
    assert noted(notes, "tokenizer", "characters", "RAM")
    ids = [list(map(characters.index, text)) for text in texts]
    assert in_libllama("in.gguf", texts=texts) == [{"ids": ids, "decoded": texts, "stops": []}]
    assert in_libllama("in.gguf", texts=["a#a"])[0]["decoded"] == ["a a"]
    assert " -p 1 " in streamconv.plan("in.gguf", "copy.gguf").run
    streamconv.convert("in.gguf", "back")
    assert {"ids": ids, "decoded": texts, "eos": None}.items() <= describe("back", texts).items()


def test_other_models_are_refused():
    bare_tokenizer(f"{tiny_model(rows=100)}/tokenizer.json")
    with refusal(ConfigError, "Unigram"):
        to_gguf()
    saved(Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]")), settings=GENERIC)
    with refusal(ConfigError, "WordPiece"):
        to_gguf()


def test_llmcs_file():
    tokenizer = byte_level(special=["<|endoftext|>"])
    spelled = {character: byte for byte in range(256) for character in spell_bytes(bytes([byte]))}
    tokens = [bytes(map(spelled.get, tokenizer.id_to_token(number))) for number in range(401)]
    write("gpt2_tokenizer.bin", slots(20240328, 2, 401, 400) + b"".join(bytes([len(each)]) + each for each in tokens))
    to_gguf(tiny_model(), tokenizer="gpt2_tokenizer.bin")
    (answer,) = in_libllama("in.gguf")
    assert answer["ids"] == [byte_level(special=[]).encode(text).ids for text in TEXTS]
    assert answer["stops"] == [400]
