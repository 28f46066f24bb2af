"""Trains tiny encoder-decoders under FSDP2 on the CPU."""

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

from transformers import AutoModelForSeq2SeqLM, BartConfig, T5Config, Trainer, TrainingArguments


ROWS = [{"input_ids": [i, i + 1, i + 2, 2], "labels": [i + 1, i, 2]} for i in range(3, 27)]
# Odd sizes give uneven shards.
T5 = {"vocab_size": 31, "d_model": 15, "d_ff": 21, "d_kv": 8, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
BART = {"vocab_size": 31, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
CONFIGS = {
    "t5": lambda: T5Config(**T5, decoder_start_token_id=0),
    "untied": lambda: T5Config(**T5, decoder_start_token_id=0, tie_word_embeddings=False),
    "bart": lambda: BartConfig(**BART, encoder_ffn_dim=8, decoder_ffn_dim=8, max_position_embeddings=8),
}


def make_trainer(folder, kind="t5", layout=None, seed=0, **args):
    """A step has 4 rows on any number of ranks. `layout` is FSDP's `state_dict_type`, if it is to be used."""
    defaults = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "disable_tqdm": True, "adam_epsilon": 1e-4}
    args = TrainingArguments(folder, **defaults | {"learning_rate": 0.01} | args)
    args.per_device_train_batch_size = 4 // args.world_size
    torch.manual_seed(seed)
    model = AutoModelForSeq2SeqLM.from_config(CONFIGS[kind]())
    trainer = Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS)
    # accelerate turns FSDP on only for GPUs.
    state, trainer.is_fsdp_enabled = trainer.accelerator.state, bool(layout)
    if layout:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=layout, auto_wrap_policy="transformer_based_wrap"
        )
    return trainer


def whole_weights(model):
    state = model.state_dict()
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()}


def train(folder, kind="t5", layout=None, checkpoint=None, args=None):
    trainer = make_trainer(folder, kind, layout, seed=int(bool(checkpoint)), **args or {})
    trainer.train(checkpoint)
    assert all(hasattr(param, "device_mesh") == bool(layout) for param in trainer.model.parameters())
    return whole_weights(trainer.model)
