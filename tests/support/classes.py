"""Tiny models of many of transformers' classes, with every parameter random, and inputs for them."""

import torch
import transformers

VOCAB, WIDTH = 96, 32
TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35, 89, 79]])
IMAGE_TOKEN = 90

_STACK = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _STACK | {"vocab_size": VOCAB, "max_position_embeddings": 24, "pad_token_id": 0}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
_GPT = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
_T5 = {"vocab_size": VOCAB, "d_model": WIDTH, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4}
_BART = {"vocab_size": VOCAB, "d_model": WIDTH, "pad_token_id": 0, "decoder_start_token_id": 2} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 40))
}
_VISION = _STACK | {"image_size": 16, "patch_size": 8}
_SPEECH = _STACK | {"vocab_size": VOCAB, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
_SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_BERT_DECODER = _ENCODER | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}

_random = torch.Generator().manual_seed(0)
_TEXT = {"input_ids": TOKENS}
_TARGET = {"decoder_input_ids": TOKENS[:, :5]}
_IMAGE = {"pixel_values": torch.randn(1, 3, 16, 16, generator=_random)}
_SOUND = {"input_values": torch.randn(1, 200, generator=_random)}
_SPECTRUM = {"input_features": torch.randn(1, 8, 20, generator=_random)}
_CAPTION = _IMAGE | {"input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, 14, 15]])}


def _llava(text_type, vision_type, strategy):
    return {
        "text_config": _DECODER | {"model_type": text_type},
        "vision_config": _VISION | {"model_type": vision_type},
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_select_strategy": strategy,
    }


# For each class, its config's values and its inputs.
CLASSES = {
    "LlamaForCausalLM": (_DECODER | {"attention_bias": True}, _TEXT),
    "MistralForCausalLM": (_DECODER | {"sliding_window": 3}, _TEXT),
    "Qwen2ForCausalLM": (_DECODER | {"tie_word_embeddings": True}, _TEXT),
    "Qwen3ForCausalLM": (_DECODER, _TEXT),
    "GemmaForCausalLM": (_DECODER, _TEXT),
    "Gemma2ForCausalLM": (_DECODER, _TEXT),
    "Gemma3ForCausalLM": (_DECODER, _TEXT),
    "GraniteForCausalLM": (_DECODER | {"residual_multiplier": 0.5}, _TEXT),
    "Olmo2ForCausalLM": (_DECODER, _TEXT),
    "CohereForCausalLM": (_DECODER | {"use_qk_norm": True}, _TEXT),
    "PhiForCausalLM": (_DECODER, _TEXT),
    "Phi3ForCausalLM": (_DECODER, _TEXT),
    "Starcoder2ForCausalLM": (_DECODER, _TEXT),
    "GPTNeoXForCausalLM": (_ENCODER, _TEXT),
    "OPTForCausalLM": (_ENCODER | {"ffn_dim": 40, "word_embed_proj_dim": 16}, _TEXT),
    "FalconForCausalLM": (_ENCODER | {"new_decoder_architecture": True, "num_kv_heads": 2}, _TEXT),
    "GPT2LMHeadModel": (_GPT, _TEXT),
    "GPTBigCodeForCausalLM": (_GPT, _TEXT),
    "GPTJForCausalLM": (_GPT | {"rotary_dim": 4}, _TEXT),
    "BloomForCausalLM": ({"vocab_size": VOCAB, "hidden_size": WIDTH, "n_layer": 2, "n_head": 4}, _TEXT),
    "MambaForCausalLM": ({"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 2, "state_size": 4}, _TEXT),
    "MixtralForCausalLM": (_DECODER | {"num_local_experts": 4}, _TEXT),
    "Qwen3MoeForCausalLM": (_DECODER | _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]}, _TEXT),
    "Glm4MoeForCausalLM": (_DECODER | _ROUTED, _TEXT),
    "DeepseekV3ForCausalLM": (_DECODER | _ROUTED | _LATENT | {"q_lora_rank": None}, _TEXT),
    "GptOssForCausalLM": (_DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}, _TEXT),
    "LlamaForSequenceClassification": (_DECODER | {"num_labels": 3}, _TEXT),
    "Qwen3Model": (_DECODER, _TEXT),
    "BertModel": (_ENCODER, _TEXT),
    "BertForMaskedLM": (_ENCODER, _TEXT),
    "RobertaForSequenceClassification": (_ENCODER | {"num_labels": 5}, _TEXT),
    "ElectraForTokenClassification": (_ENCODER | {"embedding_size": 16}, _TEXT),
    "AlbertForMaskedLM": (_ENCODER | {"embedding_size": 16}, _TEXT),
    "DebertaV2ForQuestionAnswering": (_ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, _TEXT),
    "DistilBertForMaskedLM": (
        {"vocab_size": VOCAB, "dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 40},
        _TEXT,
    ),
    "ModernBertForMaskedLM": (_ENCODER, _TEXT),
    "T5ForConditionalGeneration": (_T5 | {"feed_forward_proj": "gated-gelu"}, _TEXT | _TARGET),
    "T5EncoderModel": (_T5, _TEXT),
    "BartForConditionalGeneration": (_BART, _TEXT | _TARGET),
    "ViTForImageClassification": (_VISION, _IMAGE),
    "Dinov2Model": (_VISION | {"use_swiglu_ffn": True}, _IMAGE),
    "SwinModel": ({"image_size": 16, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}, _IMAGE),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}, _IMAGE),
    "Wav2Vec2ForCTC": (_SPEECH, _SOUND),
    "WhisperForConditionalGeneration": (_BART | {"num_mel_bins": 8, "max_source_positions": 10}, _SPECTRUM | _TARGET),
    "CLIPModel": ({"text_config": _ENCODER, "vision_config": _VISION, "projection_dim": 8}, _TEXT | _IMAGE),
    "LlavaForConditionalGeneration": (_llava("qwen2", "siglip_vision_model", "full"), _CAPTION),
    "VisionEncoderDecoderModel": (
        {"encoder": _VISION | {"model_type": "vit"}, "decoder": _BERT_DECODER},
        _IMAGE | _TARGET,
    ),
}


def tiny(name):
    model_class = getattr(transformers, name)
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in CLASSES[name][0].items()}
    model = model_class(model_class.config_class(**values)).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.normal_(std=0.3)
    return model


@torch.no_grad()
def logits(model):
    """The model's first output: logits, or a base model's hidden states."""
    return model(**CLASSES[type(model).__name__][1])[0]


def reloaded(name, folder):
    """The folder as transformers loads it, which must find every tensor and no other."""
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model
