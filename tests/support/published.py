"""Tiny models of the classes whose published folders are not simply their state dicts.

`python -m tests.support.published CLASS FOLDER` saves one with the transformers that is first on the path.
"""

import sys
from pathlib import Path

import torch
import transformers

TOKENS = torch.tensor([[3, 14, 15, 26, 5, 35]])
_TEXT = {"input_ids": TOKENS}
_PAIR = _TEXT | {"decoder_input_ids": TOKENS[:, :4]}
_random = torch.Generator().manual_seed(0)
_IMAGE = {"pixel_values": torch.randn(1, 3, 64, 64, generator=_random)}
_SPECTRUM = {"input_features": torch.randn(1, 8, 20, generator=_random), "decoder_input_ids": TOKENS}
_PAGE = _PAIR | _IMAGE | {"bbox": torch.zeros(1, 6, 4), "attention_mask": torch.ones(1, 6)}

_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENCODER = _STACK | {"vocab_size": 40, "max_position_embeddings": 16, "pad_token_id": 1}
_BART = {"vocab_size": 40, "d_model": 16, "pad_token_id": 1, "decoder_start_token_id": 2, "eos_token_id": 2} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}
_VISION = _STACK | {"num_hidden_layers": 4, "image_size": 64, "patch_size": 16}
_NECK = {"neck_hidden_sizes": [4, 4, 8, 8], "fusion_hidden_size": 8}
_BACKBONE = _VISION | {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
_ON_DINOV2 = _NECK | {"backbone_config": _BACKBONE | {"model_type": "dinov2"}, "reassemble_hidden_size": 16}
_ON_BEIT = _NECK | {"backbone_config": _BACKBONE | {"model_type": "beit"}, "bottleneck_features": 8}
_LEVIT = {"image_size": 64, "hidden_sizes": [16, 16, 24], "num_attention_heads": [1, 1, 1], "depths": [1, 1, 1]}
_T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_POSITIONS, _FIRST_RESIDUAL = "embed_positions.weight", "fusion_stage.layers.0.residual_layer1."

# For each class: its config's values, its inputs, and a part of the names that its published folders may lack.
CLASSES = {
    "EsmForMaskedLM": (_ENCODER | {"position_embedding_type": "rotary"}, _TEXT, None),
    "LevitForImageClassificationWithTeacher": (_LEVIT | {"key_dim": [8, 8, 8]}, _IMAGE, None),
    "PegasusForConditionalGeneration": (_BART, _PAIR, _POSITIONS),
    "MarianModel": (_BART, _PAIR, _POSITIONS),
    "FSMTModel": (_BART | {"src_vocab_size": 40, "tgt_vocab_size": 40}, _PAIR, _POSITIONS),
    "RoFormerForMaskedLM": (_ENCODER, _TEXT, _POSITIONS),
    "MvpForConditionalGeneration": (_BART, _PAIR, "final_logits_bias"),
    "WhisperModel": (_BART | {"num_mel_bins": 8, "max_source_positions": 10}, _SPECTRUM, f"encoder.{_POSITIONS}"),
    "DPTForDepthEstimation": (_VISION | _NECK | {"backbone_out_indices": [0, 1, 2, 3]}, _IMAGE, _FIRST_RESIDUAL),
    "DepthAnythingForDepthEstimation": (_ON_DINOV2 | {"patch_size": 16}, _IMAGE, _FIRST_RESIDUAL),
    "ZoeDepthForDepthEstimation": (_ON_BEIT, _IMAGE, _FIRST_RESIDUAL),
    "UdopForConditionalGeneration": (_T5 | {"image_size": 64}, _PAGE, "decoder.embed_patches."),
}


def tiny(name):
    """The model, with every trained parameter random."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in CLASSES[name][0].items()}
    model = model_class(model_class.config_class(**values, architectures=[name])).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if not key.endswith(CLASSES[name][2] or " "):
                parameter.normal_(std=0.3)
    return model


@torch.no_grad()
def output(model):
    """The model's first output."""
    return model(**CLASSES[type(model).__name__][1])[0]


if __name__ == "__main__":
    saved, folder = tiny(sys.argv[1]), Path(sys.argv[2])
    saved.save_pretrained(folder / "safetensors")
    saved.save_pretrained(folder / "bin", safe_serialization=False)
    saved.config.save_pretrained(folder / "state")
    torch.save({f"module.{key}": value for key, value in saved.state_dict().items()}, folder / "state/last.pt")
    torch.save(output(saved), folder / "output.pt")
