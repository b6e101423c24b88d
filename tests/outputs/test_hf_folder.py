"""A folder that a library loads stays one, and computes the same."""

import os
from pathlib import Path
from random import Random

import pytest
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

import streamconv
from streamconv.errors import VerificationError
from streamconv.outputs.folder_entries import LeftOutReason
from tests.support.models import TOKENS
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, assert_same_bits, load, logits, tensors
from tests.support.plain import contents, document, handmade_safetensors, header_entry, noted, refusal, write
from tests.support.publishing import INDEX
from tests.support.sources import hf_folder, hf_model, tiny_pipeline

KEPT = ["README.md", "LICENSE", "assets/deep/logo.png", "sparse_linear.pt", "original/params.json", ".eval/x.txt"]
LEFT = {
    LeftOutReason.COPIES: [
        "model.onnx",
        "onnx/model.onnx",
        "original/consolidated.00.pth",
        "pytorch_model.bin",
    ],
    LeftOutReason.TRAINING: ["checkpoint-5/model.safetensors", "optimizer.pt", "rng_state_0.pth", "training_args.bin"],
    LeftOutReason.CACHES: [".git/HEAD", ".gitattributes"],
    LeftOutReason.CREDENTIALS: [".env"],
}


def test_every_other_file_is_carried_and_the_rest_is_named():
    hf_folder("qwen2")
    for name in [*KEPT, *(name for names in LEFT.values() for name in names)]:
        write(f"hf/{name}", name)
    os.symlink(".", "hf/assets/loop")
    notes = streamconv.convert("hf", "out").plan.notes
    ours = {"config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"}
    assert contents().keys() == {*KEPT, *ours}
    assert all(Path("out", name).read_text() == name for name in KEPT)
    for reason, names in LEFT.items():
        assert len(noted(notes, "files", reason.value, *(name.partition("/")[0] for name in names))) == 1
    assert streamconv.verify("hf", "out").notes == []
    write("out/assets/deep/logo.png", "changed")
    with refusal(VerificationError, "logo.png"):
        streamconv.verify("hf", "out")


def test_naming_the_weights_file_carries_only_what_loaders_look_for():
    hf_folder("qwen2")
    write("hf/LICENSE", "")
    write("hf/taxes.pdf", "")
    notes = streamconv.convert("hf/model.safetensors", "out").plan.notes
    assert {"LICENSE", "taxes.pdf"} & contents().keys() == {"LICENSE"}
    assert noted(notes, "files", LeftOutReason.NO_PLACE.value, "taxes.pdf")


def test_a_destination_inside_the_source_is_not_copied_into_itself():
    hf_folder("qwen2")
    streamconv.convert("hf", "expected")
    for _ in range(2):
        streamconv.convert("hf", "hf/small", overwrite=True)
        assert contents("hf/small") == contents("expected")


def test_no_generation_config_is_invented():
    os.remove(hf_folder("llama") / "generation_config.json")
    for options in ({}, {"from_": "hf"}):
        assert "generation_config.json" not in streamconv.plan("hf", **options).names


def test_transformers_weights_names_the_source_and_is_dropped():
    state = tensors(hf_folder("qwen2"))
    expected = logits("hf")
    os.rename("hf/model.safetensors", "hf/tuned.safetensors")
    save_file({name: torch.zeros_like(tensor) for name, tensor in state.items()}, "hf/model.safetensors")
    write("hf/config.json", document("hf/config.json") | {"transformers_weights": "tuned.safetensors"})
    streamconv.convert("hf", "out")
    assert "transformers_weights" not in document("out/config.json")
    assert_logits(expected)


@pytest.mark.parametrize("saving", [{}, {"safe_serialization": False}, {"variant": "fp16"}, {"max_shard_size": "9KB"}])
@pytest.mark.parametrize("shard", [None, "10KB"])
def test_a_diffusers_pipeline(saving, shard):
    pipeline = tiny_pipeline()
    pipeline.save_pretrained("in", **saving)
    options = {"dtype": "fp16", "max_shard_size": shard}
    assert (len(streamconv.convert("in", "out", **options).plan.files) > 1) == bool(shard)
    streamconv.verify("in", "out", **options)
    loaded = type(pipeline).from_pretrained("out", variant=saving.get("variant"), use_safetensors=True)
    noise = torch.randn(1, 3, 4, 4)
    assert torch.equal(loaded.unet.float()(noise, 1).sample, pipeline.unet.half().float()(noise, 1).sample)


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_a_peft_adapter(beside_its_base):
    import peft

    base = hf_model("llama")
    base.save_pretrained("base")
    if beside_its_base:
        base.save_pretrained("in")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained("in")
    streamconv.convert("in", "out", max_shard_size="1KB")
    streamconv.verify("in", "out")
    again = type(base).from_pretrained("base")
    assert torch.equal(peft.PeftModel.from_pretrained(again, "out")(TOKENS).logits, adapted(TOKENS).logits)


def test_timms_weights_are_never_split():
    config = write("in/config.json", '{"architecture": "resnet18",  "pretrained_cfg": {}}')
    torch.save({"conv1.weight": torch.ones(300), "fc.weight": torch.ones(300)}, "in/pytorch_model.bin")
    plan = streamconv.convert("in", "out", max_shard_size="1KB").plan
    assert [file.name for file in plan.files] == ["model.safetensors"]
    assert Path("out/config.json").read_bytes() == config.read_bytes()


def test_sentence_transformers_gives_the_same_embeddings(hub):
    from sentence_transformers import SentenceTransformer

    folder = hub("sentence-transformers/all-MiniLM-L6-v2", also=["1_Pooling/*"])
    streamconv.convert(folder, "out", max_shard_size="30MB")
    streamconv.verify(folder, "out")
    texts = ["A cat sits on the mat.", "word " * 400]
    original, converted = (SentenceTransformer(path, device="cpu").encode(texts) for path in (folder, "out"))
    assert (original == converted).all()


def test_a_sentence_transformers_module_needs_no_config():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    model = SentenceTransformer(modules=[StaticEmbedding(bare_tokenizer("tokenizer.json"), embedding_dim=4)])
    model.save("in", create_model_card=False)
    streamconv.convert("in", "out")
    assert (SentenceTransformer("out").encode(["a cat"]) == model.encode(["a cat"])).all()


def test_shards_are_split_as_the_hub_splits_them():
    rng = Random(0)
    state = {f"t{n:02d}": torch.randn(rng.choice([1, 50, 200, 700])) for n in range(30)}
    save_file(state, "weights.anything")
    streamconv.convert("weights.anything", "out", max_shard_size="2kb")
    split = split_torch_state_dict_into_shards(state, max_shard_size=2000)
    assert document(f"out/{INDEX}") == {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    assert_same_bits(tensors(), state)


@pytest.mark.parametrize("source", ["links", f"links/{INDEX}"])
def test_a_folder_of_symlinks_keeps_its_side_files(source):
    hf_model("qwen2").save_pretrained("blobs", max_shard_size="20KB")
    side_files = {
        "chat_template.jinja": "{{ messages }}",
        "vocab.json": "{}",
        "merges.txt": "",
        "tokenizer_config.json": "{ }",
    }
    for name, text in side_files.items():
        write(f"blobs/{name}", text)
    os.mkdir("links")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"links/{name}")
    streamconv.convert(source, "out", dtype="bfloat16")
    assert_same_bits(tensors(), {name: tensor.bfloat16() for name, tensor in tensors("blobs").items()})
    assert {name: Path("out", name).read_text() for name in side_files} == side_files
    assert (
        document("out/config.json").items()
        >= (document("blobs/config.json") | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}).items()
    )


def test_rope_parameters_are_also_written_where_older_loaders_look():
    hf_folder("llama", rope_parameters={"rope_type": "default", "rope_theta": 123.0})
    streamconv.convert("hf", "out")
    assert document("out/config.json")["rope_theta"] == 123.0
    streamconv.convert("hf", "changed", set={"rope_theta": 9.0})
    assert_logits(logits("hf"))
    assert load("changed").config.rope_parameters["rope_theta"] == document("changed/config.json")["rope_theta"] == 9


def test_custom_code_travels_with_the_config_that_names_it():
    handmade_safetensors({"w": header_entry()}, bytes(8), "in/model.safetensors")
    write(
        "in/config.json",
        {"model_type": "x", "auto_map": {"AutoModel": "modeling_x.Model"}, "_name_or_path": "/home/ann/x"},
    )
    write("in/modeling_x.py", "from .layers import Layer\n")
    write("in/layers.py", "")
    write("in/train.py", "")
    streamconv.convert("in/model.safetensors", "out")
    assert sorted(path.name for path in Path("out").glob("*.py")) == ["layers.py", "modeling_x.py"]
    assert "ann" not in Path("out/config.json").read_text()
