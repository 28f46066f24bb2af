"""Builds upstream's models tiny, by task, and compares four accumulated batches with one. Run it to print each result."""

import gc
import inspect
import logging
import re
import sys

import torch

import transformers
from tests.trainer.accumulation_helper import flat_gradient, one_step
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto


ROWS, LENGTH, IMAGE, CLASSES = 14, 12, 32, 3
MAX_PARAMETERS = 12_000_000
SIZES = {
    r"(hidden|embedding|encoder_hidden|decoder_hidden|output_hidden|true_hidden)_size|d_model|n_embd|dim|d_embed": 32,
    r"(embed|emb|hidden|word_embed_proj|projection)_dim|embed_dim_per_layer": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)|d_ff|d_inner|n_inner|dff": 32,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"(num_|n_)?(encoder_|decoder_)?(attention_|key_value_)?heads?": 2,
    r"head_dim|d_kv|d_head|kv_lora_rank|q_lora_rank|v_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_)?chunk_size|(mamba_d_|ssm_)?state(_size)?": 16,
    r"qk_head_dim": 32,
    r"linear_num_(key|value)_heads": 2,
    r"num_kv_shared_layers": 0,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk": 2,
    r"n_group|topk_group": 1,
    r"(.*_)?vocab_size(_per_layer_input)?": 128,
    r"image_size": IMAGE,
}
TASKS = {
    "causal": "CAUSAL_LM",
    "masked": "MASKED_LM",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "multimodal": "IMAGE_TEXT_TO_TEXT",
    "tokens": "TOKEN_CLASSIFICATION",
    "answers": "QUESTION_ANSWERING",
    "choice": "MULTIPLE_CHOICE",
    "text/one": "SEQUENCE_CLASSIFICATION",
    "text/several": "SEQUENCE_CLASSIFICATION",
    "text/regression": "SEQUENCE_CLASSIFICATION",
    "image/one": "IMAGE_CLASSIFICATION",
    "image/several": "IMAGE_CLASSIFICATION",
    "image/regression": "IMAGE_CLASSIFICATION",
    "segmentation": "SEMANTIC_SEGMENTATION",
    "audio/one": "AUDIO_CLASSIFICATION",
    "ctc/mean": "CTC",
    "ctc/sum": "CTC",
    "speech": "SPEECH_SEQ_2_SEQ",
    "causal/routers": "CAUSAL_LM",
    "seq2seq/routers": "SEQ_TO_SEQ_CAUSAL_LM",
}


def classes_of(task):
    names = getattr(modeling_auto, f"MODEL_FOR_{TASKS[task]}_MAPPING_NAMES")
    return sorted({name if isinstance(name, str) else name[0] for name in names.values()})


def shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            shrink(value)
        elif type(value) in (int, float) and re.search("drop|jitter|mask_time_prob", key):
            vars(config)[key] = type(value)(0)
        elif type(value) is int and re.search("(pad|bos|eos|start|sep)_token_id", key):
            vars(config)[key] = min(value, 3)
        elif type(value) is int:
            vars(config)[key] = next((min(value, n) for name, n in SIZES.items() if re.fullmatch(name, key)), value)
        elif key in ("conv_dim", "hidden_sizes", "depths") and value and type(value[0]) is int:
            vars(config)[key] = [1 if key == "depths" else min(size, 160) for size in value]
        elif isinstance(value, list) and len(value) == layers and re.search("layer.*type", key):
            vars(config)[key] = [value[0], value[-1]]
    for key in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, key, None) is None:
            setattr(config, key, 0)
    config.use_cache = False


def build(task, name):
    model_class = getattr(transformers, name)
    config = model_class.config_class()
    shrink(config)
    config.num_labels = 1 if task.endswith("regression") else 2 if task == "answers" else CLASSES
    if task == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if task.endswith("routers"):
        text = config.get_text_config()
        if not any("router" in key for key in vars(text)):
            raise LookupError("no routers")
        for each in (config, text):
            each.output_router_logits, each.router_aux_loss_coef = True, 0.5
            each.encoder_sparse_step = each.decoder_sparse_step = 1
            each.expert_capacity = ROWS * LENGTH * 4  # No token is dropped.
    if task.startswith("ctc"):
        config.ctc_loss_reduction = task[4:]
    with torch.device("meta"):
        if model_class(config).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("not tiny")
    torch.manual_seed(0)
    model = model_class(config).float()
    # Without dropout and batch statistics, which no weighing can make equal.
    for module in model.modules():
        if isinstance(module, (torch.nn.Dropout, torch.nn.modules.batchnorm._BatchNorm)):
            module.eval()
    model.train = lambda mode=True: model
    return model


def make_rows(task, model):
    """Fourteen rows, so that the last batch is short, with ragged labels wherever the task allows them."""
    torch.manual_seed(0)
    config, takes = model.config, inspect.signature(model.forward).parameters
    rows = []
    for n in range(ROWS):
        ids = torch.randint(5, 30, (LENGTH,))
        if isinstance(getattr(config, "eos_token_id", None), int) and task.startswith("text"):
            ids[-1] = config.eos_token_id
        ragged = torch.randint(5, 30, (LENGTH,)).masked_fill(torch.arange(LENGTH) >= 2 + n * 3 // 4, -100)
        if task.startswith(("image", "segmentation")):
            row = {"pixel_values": torch.randn(3, IMAGE, IMAGE)}
        elif model.main_input_name == "input_features":
            frames = 2 * config.max_source_positions if config.model_type == "whisper" else 160
            row = {"input_features": torch.randn(frames, 80), "attention_mask": torch.ones(frames, dtype=torch.long)}
            if config.model_type == "whisper":
                row = {"input_features": row["input_features"].T}
        elif task.startswith(("audio", "ctc", "speech")):
            row = {"input_values": torch.randn(8000)}
        else:
            ids = torch.stack([ids, ids.flip(0)]) if task == "choice" else ids
            row = {"input_ids": ids} | ({"attention_mask": torch.ones_like(ids)} if "attention_mask" in takes else {})
        if task == "answers":
            row |= dict.fromkeys(["start_positions", "end_positions"], torch.tensor(n if n % 5 else 99))
        elif task == "segmentation":
            row["labels"] = torch.randint(CLASSES, (IMAGE, IMAGE))
            row["labels"][: 2 * n] = 255
        elif task == "choice" or task.endswith("/one"):
            row["labels"] = torch.tensor(n // 3 % 2)
        elif task.endswith(("several", "regression")):
            row["labels"] = torch.rand(config.num_labels).squeeze()
        else:
            row["labels"] = torch.where(ragged < 0, ragged, ragged % CLASSES) if task == "tokens" else ragged
        rows.append(row)
    # A router loss depends on which rows share a batch, so there all batches are alike.
    return rows[::4] * 4 if task.endswith("routers") else rows


def compare(task, name):
    """`"exact"`, `"said"` if it differs with a warning, `"silent"` without one, or `"skipped"`; and the details."""
    try:
        model = build(task, name)
        rows = make_rows(task, model)
        loss = model(**torch.utils.data.default_collate(rows))["loss"]
        loss.backward()
        gradient = flat_gradient(model)
        model.zero_grad()
        with torch.no_grad():
            if not (
                gradient.norm() > 0 and torch.isclose(model(**torch.utils.data.default_collate(rows))["loss"], loss)
            ):
                raise ValueError("the loss is random or not finite")
    except Exception as error:
        return "skipped", repr(error)[:100]

    said = []
    listener = logging.Handler(logging.WARNING)
    listener.emit = said.append
    logger = logging.getLogger("transformers.trainer_accumulation.loss_watch")
    logger.addHandler(listener)
    try:
        actual = one_step(model, rows, 4, 4, evaluate=False)
    finally:
        logger.removeHandler(listener)
    expected = one_step(model, rows, 16, 1, evaluate=False)
    error = max(abs(actual[0] / expected[0] - 1), ((actual[1] - expected[1]).norm() / expected[1].norm()).item())
    details = (
        f"error {error:.1e}, loss ratio {actual[0] / expected[0]:.4f} {said[0].getMessage()[80:] if said else ''}"
    )
    return "exact" if error < 1e-3 else "said" if said else "silent", details


def sweep(task):
    for n, name in enumerate(classes_of(task)):
        yield name, *compare(task, name)
        if n % 20 == 0:
            gc.collect()


if __name__ == "__main__":
    for task in sys.argv[1:] or TASKS:
        for result in sweep(task):
            print("RESULT", task, *result, sep="\t", flush=True)
