"""The flags of a very small model of each family."""

_T5 = "vocab_size=400,d_model=16,d_kv=4,d_ff=16,num_heads=2,num_layers=1"
_V1_1 = f"{_T5},feed_forward_proj=gated-gelu,tie_word_embeddings=False"
_SWITCH = _T5.replace("layers=1", "layers=2,num_experts=4,num_sparse_encoder_layers=2,num_sparse_decoder_layers=1")
_GEMMA = "vocab_size=400,hidden_size=16,intermediate_size=16,num_hidden_layers=2,head_dim=8,dropout_rate=0.1"
BART = "vocab_size=400,d_model=16," + ",".join(
    f"{stack}_{size}" for stack in ("encoder", "decoder") for size in ("layers=1", "ffn_dim=16", "attention_heads=2")
)
STACK = "vocab_size=400,hidden_size=16,num_hidden_layers=2,num_attention_heads=2"
_BERT = f"{STACK},intermediate_size=16"


def _flags(model_type, overrides, **others):
    return {"model_type": model_type, "config_overrides": overrides, **others}


ENCODER_DECODERS = {
    "t5": _flags("t5", _T5),
    "v1_1": _flags("t5", _V1_1),
    "mt5": _flags("mt5", _V1_1),
    "umt5": _flags("umt5", _V1_1),
    "byt5": _flags("t5", _V1_1, tokenizer_name="bytes"),
    "longt5": _flags("longt5", f"{_V1_1},local_radius=3,encoder_attention_type=transient-global"),
    "switch": _flags("switch_transformers", _SWITCH),
    "untied_switch": _flags("switch_transformers", f"{_SWITCH},tie_word_embeddings=False"),
    "t5gemma": _flags("t5gemma", f"{_GEMMA},num_attention_heads=2,num_key_value_heads=1,decoder.num_hidden_layers=1"),
    "bart": _flags("bart", BART),
    "mbart": _flags("mbart", BART),
}
MASKED = {
    "bert": _flags("bert", _BERT),
    "roberta": _flags("roberta", _BERT),
    "modernbert": _flags("modernbert", f"{_BERT},local_attention=8"),
    # Its attention is sparse from 32 tokens on.
    "big_bird": _flags("big_bird", f"{_BERT},block_size=4,num_random_blocks=1"),
}
CAUSAL = {"gpt2": _flags("gpt2", STACK), "llama": _flags("llama", _BERT)}
STACKS = MASKED | CAUSAL
FAMILIES = ENCODER_DECODERS | STACKS
OBJECTIVES = ("span", "ul2", "prefix_lm", "bart")


def objectives_of(family):
    return ("mlm",) if family in MASKED else ("causal_lm",) if family in CAUSAL else OBJECTIVES


def each_family(first=0):
    """Each once, and their objectives in turn."""
    return [(name, (own := objectives_of(name))[index % len(own)]) for index, name in enumerate(FAMILIES, first)]


def auto_class_of(family):
    kind = "MaskedLM" if family in MASKED else "CausalLM" if family in CAUSAL else "Seq2SeqLM"
    return f"AutoModelFor{kind}"
