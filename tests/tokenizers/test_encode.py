"""The tokenizer that `sample` runs keeps only the tokens that a text can use. It must give the whole one's ids."""

import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from streamconv.storage.local import LocalPlace
from streamconv.tokenizers.encode import encode
from streamconv.tokenizers.select import Use, choose_tokenizer
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import write
from tests.support.tokenizer_oracle import corpus, train_sentencepiece, varied_texts

TEXTS = varied_texts(60)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def runnable(folder, model_type="llama"):
    place = LocalPlace(str(folder))
    return choose_tokenizer(place, place, Use.BUILT, model_type=model_type, stated={}, rows=None, online=False).runnable


def assert_like(folder, ids_of, text_of, texts=TEXTS, together=1):
    """Texts one by one, since each that is given keeps tokens that could hide another's loss."""
    file = runnable(folder).file
    for at in range(0, len(texts), together):
        found, _, spelling = encode(folder, file, texts[at : at + together])
        assert found == [ids_of(text) for text in texts[at : at + together]]
        assert [spelling.text([*ids, 10**6]) for ids in found] == [text_of(ids) for ids in found]


def trained(kind):
    from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

    suffix = {"end_of_word_suffix": "</w>"} if kind == "suffixes" else {}
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=kind == "bytes", **suffix))
    if kind == "bytes":
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    elif kind == "spaces":  # whose tokens span words, so that merges are saved as pairs
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Prepend(" ")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>"], show_progress=False, **suffix)
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.add_tokens([tokenizers.AddedToken("<sep>", normalized=False)])
    tokenizer.add_special_tokens(["[MASK]"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "spaces", "suffixes", "unigram"])
def test_a_tokenizer_json_gives_its_own_ids(kind):
    whole = bare_tokenizer("unused.json") if kind == "unigram" else trained(kind)
    whole.enable_truncation(3)
    whole.enable_padding(length=50)
    write("own/tokenizer.json", b"\xef\xbb\xbf" + whole.to_str().encode())
    whole.no_truncation(), whole.no_padding()
    assert_like("own", lambda text: whole.encode(text).ids, whole.decode)


def test_a_sentencepiece_model_that_transformers_saved():
    model = train_sentencepiece(model_type="bpe", byte_fallback=True, normalization_rule_name="identity")
    write("own/tokenizer.model", model)
    write("own/tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert_like("own", lambda text: theirs.encode(text, add_bos=True), theirs.decode, [*corpus()[:20], "a Ω👨"])


def test_a_published_tokenizer(hub):
    whole = tokenizers.Tokenizer.from_file(f"{hub(SMOL)}/tokenizer.json")
    texts = [*TEXTS[:20], "<|im_start|>user\nInternationalisation, 1,234.5<|im_end|>"]
    assert_like(hub(SMOL), lambda text: whole.encode(text).ids, whole.decode, texts, together=7)


def test_a_prefix_space_that_only_the_settings_ask_for(hub):
    write("own/tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    shutil.copy(Path(hub("openai-community/gpt2"), "tokenizer.json"), "own")
    theirs = AutoTokenizer.from_pretrained("own")
    assert_like("own", theirs.encode, theirs.decode, ["Hello world"])


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "NovelTokenizer"])
def test_vocab_json_is_split_as_its_class_splits(hub, kind):
    write("own/tokenizer_config.json", {"tokenizer_class": kind, "eos_token": "<|endoftext|>"})
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(Path(hub("openai-community/gpt2"), name), "own")
    if kind == "NovelTokenizer":
        assert runnable("own") is None
        return
    theirs = AutoTokenizer.from_pretrained("own")
    texts = [*TEXTS[:20], "It'S 12345 cafe\u0301s.\n\n<|endoftext|>Next"]
    assert_like("own", theirs.encode, lambda ids: theirs.decode(ids, skip_special_tokens=True), texts, together=21)
