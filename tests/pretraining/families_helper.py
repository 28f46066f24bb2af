"""The flags of a very small model of each family."""

_T5 = "vocab_size=400,d_model=16,d_kv=4,d_ff=16,num_heads=2,num_layers=1"
_V1_1 = f"{_T5},feed_forward_proj=gated-gelu,tie_word_embeddings=False"
_SWITCH = _T5.replace("layers=1", "layers=2,num_experts=4,num_sparse_encoder_layers=2,num_sparse_decoder_layers=1")
_GEMMA = "vocab_size=400,hidden_size=16,intermediate_size=16,num_hidden_layers=2,head_dim=8,dropout_rate=0.1"
BART = "vocab_size=400,d_model=16," + ",".join(
    f"{stack}_{size}" for stack in ("encoder", "decoder") for size in ("layers=1", "ffn_dim=16", "attention_heads=2")
)


def _flags(model_type, overrides, **others):
    return {"model_type": model_type, "config_overrides": overrides, **others}


FAMILIES = {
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
OBJECTIVES = ("span", "ul2", "prefix_lm", "bart")
