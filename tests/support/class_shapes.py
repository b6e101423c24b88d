"""The names and shapes that checkpoints of a few of transformers' classes hold, written out by hand."""

VOCAB, WIDTH, MLP, KV = 40, 48, 72, 16
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
}
LLAMA = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 2, "head_dim": 8}
TIED = LLAMA | {"tie_word_embeddings": True}
MIXTRAL = LLAMA | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertForMaskedLM"], "max_position_embeddings": 16}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
GATED = {"mlp.gate_proj.weight": (MLP, WIDTH), "mlp.up_proj.weight": (MLP, WIDTH), "mlp.down_proj.weight": (WIDTH, MLP)}


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def without(shapes, *fragments):
    kept = {name: shape for name, shape in shapes.items() if not any(fragment in name for fragment in fragments)}
    assert kept != shapes
    return kept


def llama(layers=3, rest=GATED):
    layer = rest | {
        "self_attn.q_proj.weight": (WIDTH, WIDTH),
        "self_attn.k_proj.weight": (KV, WIDTH),
        "self_attn.v_proj.weight": (KV, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, WIDTH),
        "input_layernorm.weight": (WIDTH,),
        "post_attention_layernorm.weight": (WIDTH,),
    }
    shapes = {EMBEDDING: (VOCAB, WIDTH), "model.norm.weight": (WIDTH,), HEAD: (VOCAB, WIDTH)}
    for number in range(layers):
        shapes |= under(f"model.layers.{number}.", layer)
    return shapes


def mixtral(experts=4):
    rest = {"gate.weight": (experts, WIDTH)}
    for number in range(experts):
        rest |= under(
            f"experts.{number}.", {"w1.weight": (MLP, WIDTH), "w2.weight": (WIDTH, MLP), "w3.weight": (MLP, WIDTH)}
        )
    return llama(rest=under("block_sparse_moe.", rest))


def linear(name, rows, columns):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


def old_norm(name):
    return {f"{name}.LayerNorm.gamma": (WIDTH,), f"{name}.LayerNorm.beta": (WIDTH,)}


def bert_body():
    layer = old_norm("attention.output") | old_norm("output")
    for name in ("self.query", "self.key", "self.value", "output.dense"):
        layer |= linear(f"attention.{name}", WIDTH, WIDTH)
    layer |= linear("intermediate.dense", MLP, WIDTH) | linear("output.dense", WIDTH, MLP)
    shapes = old_norm("embeddings") | linear("pooler.dense", WIDTH, WIDTH) | {"embeddings.position_ids": (1, 16)}
    for name, rows in (("word", VOCAB), ("position", 16), ("token_type", 2)):
        shapes[f"embeddings.{name}_embeddings.weight"] = (rows, WIDTH)
    for number in range(3):
        shapes |= under(f"encoder.layer.{number}.", layer)
    return shapes


def published_bert():
    head = linear("transform.dense", WIDTH, WIDTH) | old_norm("transform") | {"bias": (VOCAB,)}
    return under("bert.", bert_body()) | under("cls.predictions.", head) | linear("cls.seq_relationship", 2, WIDTH)
