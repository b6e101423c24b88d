"""What is particular to some of transformers' model types, and that neither a config nor the catalogue shows."""

import re
from enum import Enum, auto

# The key by which transformers 5 records whether a model with SCALES_TIED_HEAD scales its decoder's output.
SCALES_DECODER = "scale_decoder_outputs"
# A buffer of BART and its relatives. It starts at zero, and resizing the vocabulary pads it with zeros.
LOGITS_BIAS = "final_logits_bias"
# The start of the names in a multimodal class's language model, as transformers 5 has them in memory.
LANGUAGE_MODEL = re.compile(r"(\w+\.)*?(language|text)_model\.")


class Quirk(Enum):
    """One way in which a model type departs from the usual."""

    CONV1D = auto()  # `c_attn` and its like are Conv1D, whose weight is (in, out). Others have linear layers so named
    TRANSPOSED_EXPERTS = auto()  # a stack of experts is (experts, in, out)
    STACKS_QUANTIZED_EXPERTS = auto()  # llm-compressor takes its stacks apart, so dequantizing must stack them again
    INTERLEAVES_GATE_AND_UP = auto()  # in such a stack, their columns take turns
    SCALES_EMBEDDING = auto()  # its embedding module multiplies what it looks up
    MAY_SCALE_EMBEDDING = auto()  # it does so if the config has `scale_embedding`
    SCALES_TIED_HEAD = auto()  # it scales the decoder's output only while the head is tied
    UNTIES_EXACTLY = auto()  # and that scale can be folded into a head of its own
    ALWAYS_SAYS_TIED = auto()  # transformers 5 saves tie_word_embeddings as true, whatever the weights are
    REPEATS_LAYERS = auto()  # its config counts each pass through a layer
    SHARES_KEYS_AND_VALUES = auto()  # its last `num_kv_shared_layers` layers take those of earlier layers
    NUMBERS_ITS_LAYERS = auto()  # a layer's code reads the layer's number, or its place among the others
    COUNTS_ITS_LAYERS = auto()  # a layer's code reads how many layers there are
    ENDS_WITH_FULL_ATTENTION = auto()  # whatever the last of its `layer_types` is


_MODEL_TYPES = {
    Quirk.CONV1D: "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp clvp_decoder",
    Quirk.TRANSPOSED_EXPERTS: "gpt_oss aria aria_text ergo openai_privacy_filter",
    Quirk.STACKS_QUANTIZED_EXPERTS: "llama4 llama4_text gpt_oss",
    Quirk.INTERLEAVES_GATE_AND_UP: "gpt_oss",
    Quirk.SCALES_EMBEDDING: "gemma3_text gemma3n_text",
    Quirk.MAY_SCALE_EMBEDDING: (
        "bart bigbird_pegasus biogpt blenderbot m2m_100 mbart nllb-moe pegasus_x plbart seamless_m4t seamless_m4t_v2 "
        "trocr xglm"
    ),
    Quirk.SCALES_TIED_HEAD: "t5 mt5 umt5 longt5 switch_transformers udop pop2piano",
    Quirk.UNTIES_EXACTLY: "t5",
    Quirk.ALWAYS_SAYS_TIED: "mt5 umt5",
    Quirk.REPEATS_LAYERS: "dory",
    Quirk.SHARES_KEYS_AND_VALUES: "gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text",
    Quirk.NUMBERS_ITS_LAYERS: "beam deberta-v2 diffllama zamba zamba2 zaya",
    Quirk.COUNTS_ITS_LAYERS: "esmc gpt_neox_japanese minicpm3 minimax neomme",
    Quirk.ENDS_WITH_FULL_ATTENTION: "diffusion_gemma_text gemma4_text gemma4_unified_text",
}


SINUSOIDAL = "autoformer informer marian pegasus roformer time_series_transformer"  # which share one formula

# Patterns of names in memory, each with the model types that have such tensors. Published folders may lack any of them.
# These are saved like weights, but follow from the config, and loading computes them if they are absent.
COMPUTED_TABLES = {
    r"embed_positions\.weight$": f"{SINUSOIDAL} fsmt",
    r"encoder\.embed_positions\.weight$": "whisper",
    r"embeddings\.position_embeddings$": "vit_mae",
    r"final_logits_bias$": "mvp",
    r"\.pos_idx_to_embed$": "florence2",
    r"\.(slope_rate|(query|key|diagonal)_decay)$": "minimax",
    r"\.n_points_scale$": "rt_detr_v2",
    r"criterion\.empty_weight$": "eomt eomt_dinov3 mask2former maskformer oneformer videomt",
}
# These are built, but no forward pass reaches them: a first fusion layer has no residual input, and a decoder no image.
UNUSED_MODULES = {
    r"fusion_stage\.layers\.0\.residual_layer1\.": "depth_anything dpt prompt_depth_anything zoedepth",
    r"fusion_stage\.intermediate\.0\.residual_layer1\.": "depth_pro",
    r"decoder\.embed_patches\.": "udop",
}
# Of any class. Only training reads these, and the heads for pretraining, which read the first two.
TRAINING_ONLY = re.compile(
    r"(^|\.)((masked_spec_embed|mask_token|num_batches_tracked|criterion\.empty_weight)$"
    r"|(auxiliary_head|denoising_class_embed)\.)"
)


def quirks_of(*model_types: str | None) -> frozenset[Quirk]:
    """The quirks that any of these model types has."""
    return frozenset(quirk for quirk, names in _MODEL_TYPES.items() if not set(names.split()).isdisjoint(model_types))
