"""A converted tokenizer.model gives the ids that SentencePiece gives."""

from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.support.plain import write
from tests.support.tokenizer_oracle import (
    AS_LLAMA,
    choose,
    describe,
    in_both_versions,
    train_sentencepiece,
    varied_texts,
    written,
)

UNIGRAM = 1


USER_PIECES = {"user_defined_symbols": ["<sep>", "<sep>x", "[MASK]", "\n"], "control_symbols": ["<ctl>"]}


TRAININGS = [
    AS_LLAMA,
    AS_LLAMA | USER_PIECES,
    AS_LLAMA | {"model_type": "unigram"},
    {"model_type": "bpe"},
    {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False},
    {"model_type": "bpe", "add_dummy_prefix": False, "normalization_rule_name": "nmt_nfkc_cf"} | USER_PIECES,
    {"model_type": "unigram", "byte_fallback": True} | USER_PIECES,
    {"model_type": "unigram", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    {"model_type": "bpe", "bos_id": 2, "eos_id": 1, "bos_piece": "[B]", "eos_piece": "[E]", "unk_piece": "[U]"},
]


def with_tied_runs_of_spaces(content):
    """As Llama 2's own model has them."""
    model = ModelProto.FromString(content)
    pieces = [piece for piece in model.pieces if not (len(piece.piece) > 1 and set(piece.piece) == {"▁"})]
    pieces += [ModelProto.SentencePiece(piece="▁" * length, score=-1e9) for length in (2, 4, 8, 5, 3, 6, 7)]
    return ModelProto(pieces=pieces, trainer_spec=model.trainer_spec, normalizer_spec=model.normalizer_spec)


def test_sentencepiece_models_give_their_own_ids():
    models = [train_sentencepiece(**options) for options in TRAININGS]
    models.append(with_tied_runs_of_spaces(models[0]).SerializeToString())
    chosen = []
    for number, model in enumerate(models):
        write(f"in{number}/tokenizer.model", model)
        chosen.append(choose(folder=f"in{number}"))
    texts = varied_texts()
    folders = [written(tokenizer, f"out{number}") for number, tokenizer in enumerate(chosen)]
    for model, tokenizer, loaded in zip(models, chosen, in_both_versions(folders, texts), strict=True):
        original = sentencepiece.SentencePieceProcessor(model_proto=model)
        expected = original.encode(texts, add_bos=original.bos_id() >= 0)
        differing = [(ours, theirs) for ours, theirs in zip(loaded["ids"], expected, strict=True) if ours != theirs]
        if ModelProto.FromString(model).trainer_spec.model_type == UNIGRAM:
            # The same pieces in another order have the same score, and rounding picks one of them.
            assert len(differing) < len(texts) / 20
            differing = [(ours, theirs) for ours, theirs in differing if sorted(ours) != sorted(theirs)]
        assert differing == []
        ids = {"bos": original.bos_id(), "eos": original.eos_id(), "pad": original.pad_id()}
        ids = {role: number for role, number in ids.items() if number >= 0}
        assert tokenizer.token_ids == {f"{role}_token_id": number for role, number in ids.items()}
        assert {role: loaded[role] for role in ("bos", "eos", "pad") if loaded[role] is not None} == ids
        assert (loaded["size"], loaded["unk"]) == (original.vocab_size(), original.unk_id())
        assert loaded["inputs"] == ["attention_mask", "input_ids"]
    assert describe("out0", texts)["decoded"] == [text.replace("▁", " ") for text in texts]
    assert Path("out0/tokenizer.model").read_bytes() == models[0]
