"""Glm4MoeForCausalLM, as GLM-4.5 is: Qwen3's attention with partial RoPE, and experts with sigmoid routing."""

from msgspec.structs import replace

from streamconv.architectures import moe, sigmoid_moe
from streamconv.architectures.base import PARTIAL_ROTARY, Count, Field
from streamconv.architectures.llama import LLAMA, PARTIAL_ROTARY_FIELD, context_field, defaults
from streamconv.architectures.qwen3 import QK_NORMS

_QK_NORM = "use_qk_norm"

GLM4_MOE = LLAMA.extend(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    new_family=True,
    decoder="streamconv.inference.models.glm4_moe:Glm4MoeDecoder",
    fields={
        **defaults(num_key_value_heads=8, rms_norm_eps=1e-5),
        **context_field(usual=131072, transformers=131072),
        **sigmoid_moe.fields(groups=1, chosen_groups=1, scale=1.0),
        PARTIAL_ROTARY: replace(PARTIAL_ROTARY_FIELD, transformers=0.5),
        "head_dim": Field(Count),
        _QK_NORM: Field(bool, transformers=False, spellings=(r"qk_?(layer_?)?norm",)),
    },
    weights={name: weight._replace(when=_QK_NORM) for name, weight in QK_NORMS.items()} | sigmoid_moe.WEIGHTS,
    counts={moe.EXPERT: sigmoid_moe.EXPERTS},
    without=["mlp_bias", "model.layers.{i}.self_attn.o_proj.bias"],
    synonyms=sigmoid_moe.SYNONYMS,
    in_memory=moe.FUSED,
    mtp_count=sigmoid_moe.MTP_LAYERS,
    may_be_zero=(sigmoid_moe.SHARED_WIDTH,),
    has_irregular_releases=True,
    complete=sigmoid_moe.with_routing(LLAMA.complete),
    traits=LLAMA.traits | sigmoid_moe.TRAITS,
)
