"""Qwen2ForCausalLM: a Llama with biases on q, k and v."""

from streamconv.architectures import qwen_base
from streamconv.architectures.llama import LLAMA

QWEN2 = LLAMA.extend(
    "qwen2",
    "Qwen2ForCausalLM",
    decoder=LLAMA.decoder,
    fields=qwen_base.FIELDS,
    weights={
        name: weight._replace(when=None)
        for name, weight in LLAMA.weights.items()
        if name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))
    },
    without=["attention_bias", "mlp_bias"],
    respell=qwen_base.respell,
    complete=qwen_base.complete,
    spell=qwen_base.spell,
    after_set=qwen_base.after_set,
)
