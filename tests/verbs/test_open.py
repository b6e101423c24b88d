"""`open`, against the same tensors in torch."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from tests.support.numpy_models import assert_same_arrays, llmc_as_hf, random_llmc
from tests.support.outputs import tensors
from tests.support.plain import contents, document, flip
from tests.support.sources import hf_folder


def random_index(chance, shape):
    def of_an_axis(size):
        ends = [None, *range(-size - 1, size + 2)]
        step = chance.choice([None, 1, 2, 3, -1, -5])
        return chance.choice([chance.randrange(-size, size), slice(chance.choice(ends), chance.choice(ends), step)])

    index, cut = [of_an_axis(size) for size in shape], chance.randint(0, len(shape))
    return tuple(chance.choice([index, index[:cut], [..., *index[cut:]]]))


@pytest.mark.parametrize("options", [{}, {"average": "model.bin"}])
def test_any_slice_of_a_transposed_or_computed_tensor(options, tiny_tiles):
    random_llmc()
    expected, chance = llmc_as_hf(), random.Random(0)
    with streamconv.open("model.bin", **options) as model:
        assert_same_arrays({name: np.asarray(tensor) for name, tensor in model.items()}, expected)
        for name in chance.choices(list(model), k=300):
            index = random_index(chance, model[name].shape)
            np.testing.assert_array_equal(model[name][index], expected[name][index], f"{name}{index}", strict=True)


def test_slices_of_a_layout_that_interleaves_and_stacks():
    streamconv.convert(hf_folder("llama"), "meta", to="meta")
    expected, chance, model = tensors("hf"), random.Random(1), streamconv.open("meta")
    for name in chance.choices([name for name in model if "q_proj" in name], k=200):
        index = random_index(chance, model[name].shape)
        np.testing.assert_array_equal(model[name][index], expected[name].numpy()[index], strict=True)


def test_each_dtype_as_numpy_can_hold_it():
    narrow = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    dtypes = [*narrow, torch.float16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64]
    stored = {str(dtype): (torch.randn(2, 3, 4) * 9).to(dtype) for dtype in dtypes}
    stored |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    save_file(stored, "w.safetensors")
    model = streamconv.open("w.safetensors")
    assert model.config == {}
    for name, tensor in stored.items():
        assert (model[name].dtype, model[name].shape) == (str(tensor.dtype).removeprefix("torch."), tensor.shape)
        expected = (tensor.float() if tensor.dtype in narrow else tensor).numpy()
        np.testing.assert_array_equal(model[name].numpy(), expected, strict=True)
        np.testing.assert_array_equal(model[name][...], expected, strict=True)


@pytest.mark.parametrize("from_", [None, "hf"])
def test_it_is_the_model_that_convert_writes(from_):
    hf_folder("qwen2", tie_word_embeddings=True, use_sliding_window=True, sliding_window=3, max_window_layers=1)
    options = {"dtype": "bf16", "layers": "1,0", "from_": from_}
    streamconv.convert("hf", "out", **options)
    with streamconv.open("hf", **options) as model:
        assert model.config == document("out/config.json")
        assert transformers.AutoConfig.for_model(**model.config).sliding_window == 3
        assert_same_arrays(
            {name: model[name][:] for name in model}, {n: t.float().numpy() for n, t in tensors().items()}
        )
        assert model.ties == {"lm_head.weight": "model.embed_tokens.weight"}
        assert model["lm_head.weight"][5].tolist() == tensors()["model.embed_tokens.weight"][5].tolist()


def test_threads_may_share_it_and_closing_ends_its_own():
    before, expected = threading.active_count(), tensors(hf_folder("llama"))
    with streamconv.open("hf") as model, ThreadPoolExecutor(4) as pool:
        read = dict(zip(model, pool.map(np.asarray, model.values()), strict=True))
    assert_same_arrays(read, {name: tensor.numpy() for name, tensor in expected.items()})
    assert threading.active_count() <= before
    with pytest.raises(streamconv.UsageError):
        model["lm_head.weight"][0]


@pytest.mark.parametrize(
    ("index", "kind"), [(99, IndexError), ((0, 0), IndexError), ([1], TypeError), (None, TypeError)]
)
def test_a_wrong_index_fails_as_in_numpy(index, kind):
    model = streamconv.open(random_llmc())
    with pytest.raises(kind):
        model["transformer.ln_f.bias"][index]
    with pytest.raises(KeyError):
        model["ln_f"]


def test_a_damaged_or_changed_file_is_an_error():
    torch.save({"w": torch.zeros(1000), "v": torch.ones(3)}, "w.pt")
    flip("w.pt", 2500)
    before, model = contents("."), streamconv.open("w.pt")
    with pytest.raises(streamconv.DataError):
        model["w"].numpy()
    assert model["v"][0] == 1 and contents(".") == before
    torch.save({"w": torch.zeros(2000), "v": torch.ones(3)}, "w.pt")
    with pytest.raises(streamconv.SourceChangedError):
        model["v"].numpy()
