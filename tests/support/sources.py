"""Write checkpoints as their own code bases do. Nothing here uses streamconv."""

import struct
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.models import (
    HEADS,
    KV_HEADS,
    LAYERS,
    MLP,
    POSITIONS,
    VOCAB,
    WIDTH,
    LinearGpt2,
    angles,
    fused_state,
    nanogpt_state,
    random,
)
from tests.support.plain import slots, write

FUSED_CONFIG = f"d_model: {WIDTH}\nn_layers: {LAYERS}\nn_heads: {HEADS}\nn_kv_heads: {KV_HEADS}\nrope_theta: 500000.0\n"
PARAMS = {
    "dim": WIDTH,
    "n_layers": LAYERS,
    "n_heads": HEADS,
    "n_kv_heads": KV_HEADS,
    "norm_eps": 1e-5,
    "vocab_size": -1,
}
GPT2_BLOCK = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def llmc_units(state, padded=True):
    """A GPT-2 under nanoGPT's names and orientation, as (name, tensor) in llm.c's order."""
    layers = sum(name.endswith("ln_1.weight") for name in state)
    per_layer = [f"h.{i}.{name}.{kind}" for name in GPT2_BLOCK for kind in ("weight", "bias") for i in range(layers)]
    wte = state["transformer.wte.weight"]
    wte = torch.cat([wte, wte.new_zeros(-len(wte) % 128 * padded, wte.shape[1])])
    return [
        ("wte", wte),
        *((n, state[f"transformer.{n}"]) for n in ("wpe.weight", *per_layer, "ln_f.weight", "ln_f.bias")),
    ]


def llmc_gpt2(path="model.bin", state=None, version=3, heads=HEADS):
    state = state or nanogpt_state(LinearGpt2())
    units = llmc_units(state, padded=version > 1)
    (vocab, width), layers = state["transformer.wte.weight"].shape, (len(units) - 4) // 12
    header = slots(20240326, version, len(units[1][1]), vocab, layers, heads, width, len(units[0][1]) * (version > 1))
    narrow = {name for name, _ in units if version == 5 or (version == 4 and "ln_" not in name)}
    return write(path, b"".join([header, *(raw(t.bfloat16() if name in narrow else t) for name, t in units)]))


def llmc_states(folder, state, step, ranks, sharded=True, moment_size=4, shuffled=True):
    for rank in range(ranks):
        master = b"".join(raw(t.flatten().chunk(ranks)[rank] if sharded else t) for _, t in llmc_units(state))
        trailer = struct.pack("<Q2iQ3i", 2, 0, 1, 3, 0, 1, 2) + bytes(2520) if shuffled else b""
        header = slots(20240527, 1, ranks, rank, 1, shuffled, 0, 0, 0, 0, step)
        write(
            f"{folder}/state_{step:08d}_{rank:05d}.bin",
            header + b"\x55" * (len(master) * moment_size // 2) + master + trailer,
        )


def per_layer(state, *names):
    return [torch.cat([state[f"layers.{i}.{name}.weight"] for name in names]) for i in range(LAYERS)]


def llmc_llama(state, variant, path="model.bin", bias=0.0):
    """From a state under Meta's names. The multiplier 0.6 and multiples of 16 give its MLP width of 80."""
    sizes = (20240803, 3, POSITIONS, VOCAB, LAYERS, HEADS, KV_HEADS, WIDTH)
    wte, head, norm = (state[f"{name}.weight"] for name in ("tok_embeddings", "output", "norm"))
    kinds = [["attention_norm"], ["attention.wq", "attention.wk", "attention.wv"], ["attention.wo"], ["ffn_norm"]]
    up, gate, down = (f"feed_forward.{name}" for name in ("w3", "w1", "w2"))
    floats = struct.pack("<3f", 0.6, 1e-5, 5e5).ljust(1024, b"\xff")
    header = {
        "A": slots(*sizes, 0, 16, 0, 500000, 1, 4, 3, 1),
        "C": slots(*sizes, 16, 1, head is wte, 3, 1) + floats,
    }.get(variant, slots(*sizes, 16, 1, 3, 1) + floats)
    if variant in ("A", "B0"):
        body = [wte, *(t for kind in [*kinds, [up], [gate], [down]] for t in per_layer(state, *kind)), norm, head]
    else:
        body = [wte] if head is wte else [wte, head]
        for tensors in [*(per_layer(state, *kind) for kind in [*kinds, [up, gate], [down]]), [norm]]:
            body += [*tensors, *(torch.full([len(tensor)], bias) for tensor in tensors)]
    return write(path, header + b"".join(map(raw, body)))


def llama2c(state, version, path="model.bin", theta=1e4):
    wte, head, norm = (state[f"{name}.weight"] for name in ("tok_embeddings", "output", "norm"))
    attention = [t for name in "qkvo" for t in per_layer(state, f"attention.w{name}")]
    ffn = [t for name in "123" for t in per_layer(state, f"feed_forward.w{name}")]
    first, second = per_layer(state, "attention_norm"), per_layer(state, "ffn_norm")
    vocab = VOCAB if version or head is wte else -VOCAB
    header = struct.pack("<7i", WIDTH, MLP, LAYERS, HEADS, KV_HEADS, vocab, POSITIONS)
    turns = angles(POSITIONS, theta)
    body = [wte, *first, *attention, *second, *ffn, norm, turns.real, turns.imag]
    if version:
        header = (b"24ka" + struct.pack("<i", version) + header + bytes([head is wte])).ljust(256, b"\0")
        body = [*first, *second, norm, wte, *attention, *ffn]
    return write(path, header + b"".join(map(raw, body if head is wte else [*body, head])))


def fused(state=None, config=FUSED_CONFIG, folder="checkpoint", **saving):
    write(f"{folder}/config.yaml", config)
    torch.save(state or fused_state(), f"{folder}/model.pt", **saving)
    return Path(folder)


def meta(state, ranks=1, params=PARAMS, embedding_axis=0, folder="checkpoint"):
    write(f"{folder}/params.json", params)
    axes = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1} | dict.fromkeys(
        ("wq", "wk", "wv", "w1", "w3", "output"), 0
    )
    for rank in range(ranks):
        own = {} if "rope_theta" in params else {"rope.freqs": angles(2, 1e4)[1, 0].angle().bfloat16()}  # as in Llama 2
        for name, tensor in state.items():
            kind = name.split(".")[-2]
            pieces = min(ranks, params["n_kv_heads"]) if kind in ("wk", "wv") else ranks
            own[name] = (
                tensor.tensor_split(pieces, axes[kind])[rank * pieces // ranks].clone() if kind in axes else tensor
            )
        torch.save(own, f"{folder}/consolidated.{rank:02d}.pth")
    return Path(folder)


def hf_model(architecture, **config):
    import transformers

    if architecture == "gpt2":
        sizes = {"n_positions": POSITIONS, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
    else:
        sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
        sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": POSITIONS}
    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2} | sizes | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    for parameter in model.parameters():
        parameter.data = random(*parameter.shape)
    return model.eval()


def hf_folder(architecture, folder="hf", **config):
    hf_model(architecture, **config).save_pretrained(folder)
    return Path(folder)


def tiny_pipeline():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler())


def save_mixed():
    state = {"a.0.weight": torch.ones(3, 5).bfloat16(), "a.1.weight": torch.ones(5).bfloat16()}
    save_file(state | {"a.1.bias": torch.ones(2), "b.count": torch.tensor(7)}, "in.safetensors")
    return "in.safetensors"
