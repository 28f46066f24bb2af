"""Tiny models, and runs whose weights are known at each checkpoint."""

import gc
import warnings
from contextlib import contextmanager
from logging import WARNING, Handler
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import transformers
from transformers import AutoConfig, Trainer, TrainerCallback, TrainingArguments
from transformers.testing_utils import TestCasePlus


TEXT = [{"input_ids": [2 + i, 5, 1], "labels": [3 + i, 4, 1]} for i in range(8)]
IMAGES = [{"pixel_values": torch.arange(192.0).view(3, 8, 8).add(i).sin(), "labels": i % 2} for i in range(8)]
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"vocab_size": 16, "d_model": 8, "pad_token_id": 0, "decoder_start_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
MODELS = {
    "bert": ("BertForMaskedLM", SIZES),
    "llama": ("LlamaForCausalLM", SIZES),
    "gpt_neox": ("GPTNeoXForCausalLM", SIZES),
    # More than ten, so that the order of their names is not that of their numbers.
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_key_value_heads": 2, "num_local_experts": 12}),
    "laguna": (
        "LagunaForCausalLM",
        SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_experts": 8, "moe_intermediate_size": 16},
    ),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 8, "patch_size": 4}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}),
    "t5": ("T5ForConditionalGeneration", SEQ2SEQ | {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "marian": ("MarianMTModel", SEQ2SEQ),
}


def tiny(family, seed=0, model_class=None, **changes):
    name, sizes = MODELS[family]
    torch.manual_seed(seed)
    return (model_class or getattr(transformers, name))(AutoConfig.for_model(family, **sizes | changes))


def rows_for(model):
    return IMAGES if getattr(model, "main_input_name", None) == "pixel_values" else TEXT


def weights(model):
    """A copy of every tensor, whatever the model's `state_dict` leaves out."""
    state = torch.nn.Module.state_dict(getattr(model, "_orig_mod", model))
    return {name.replace("_orig_mod.", ""): value.clone() for name, value in state.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit_weights(checkpoint, edit, name="model.safetensors"):
    file = Path(checkpoint, name)
    save_file({key: value.clone() for key, value in edit(load_file(file)).items()}, file, {"format": "pt"})


def without(part):
    return lambda saved: {name: value for name, value in saved.items() if part not in name}


@contextmanager
def warnings_said():
    """What Trainer logs as a warning, but for changed settings, and what any library warns of keys."""
    said = []
    handler = Handler(WARNING)
    handler.addFilter(lambda record: "trainer" in record.name and not record.name.endswith(".run_settings"))
    handler.emit = lambda record: said.append(record.getMessage())
    transformers.logging.add_handler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield said
        said += [str(each.message) for each in caught if "keys" in str(each.message)]
    finally:
        transformers.logging.get_logger().removeHandler(handler)


class Snapshots(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.at[state.global_step] = weights(model)

    on_step_end = on_train_begin


def recording_trainer(model, folder, rows=None, trainer_class=Trainer, best=False, **changes):
    """A run of two steps that saves both. Under `best`, the first of them is the best."""
    args = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    args |= {"per_device_train_batch_size": 2, "remove_unused_columns": False, "label_names": ["labels"]}
    if best:
        args |= {"load_best_model_at_end": True, "metric_for_best_model": "youth"}
        args |= {"eval_strategy": "steps", "eval_steps": 1}
    rows, snapshots = rows or rows_for(model), Snapshots()
    trainer = trainer_class(
        model,
        TrainingArguments(str(folder), **args | changes),
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda _: {"youth": -trainer.state.global_step},
        preprocess_logits_for_metrics=lambda logits, labels: labels,
        callbacks=[snapshots],
    )
    trainer.at = snapshots.at
    return trainer


class WeightsCase(TestCasePlus):
    def setUp(self):
        super().setUp()
        # Each run collects garbage, and looking through the imported modules would take most of its time.
        gc.freeze()
        self.addCleanup(gc.unfreeze)

    def trained(self, model, **kwargs):
        """The first checkpoint of a run, and the model's weights by step."""
        trainer = recording_trainer(model, self.get_auto_remove_tmp_dir(), **kwargs)
        trainer.train()
        self.assertTrue(any(not torch.equal(value, trainer.at[2][name]) for name, value in trainer.at[1].items()))
        return f"{trainer.args.output_dir}/checkpoint-1", trainer.at

    def resumed(self, model, checkpoint, **kwargs):
        trainer = recording_trainer(model, self.get_auto_remove_tmp_dir(), save_strategy="no", **kwargs)
        trainer.train(checkpoint)
        return trainer.at

    def assert_restores(self, first, second, **kwargs):
        """`first` ends as its best checkpoint, and `second` goes on from that as `first` did."""
        checkpoint, unbroken = self.trained(first, best=True, **kwargs)
        assert_same(weights(first), unbroken[1])
        resumed = self.resumed(second, checkpoint, **kwargs)
        assert_same(resumed[1], unbroken[1])
        # Products round differently for weights that `from_pretrained` has mapped from a file.
        torch.testing.assert_close(resumed[2], unbroken[2])
        return checkpoint


def lora(**changes):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | changes)


def adapted(seed, configs, family="llama", injected=False, **kwargs):
    """The same base model at each call, with adapters whose first values depend on `seed`. The last is active."""
    from peft import get_peft_model

    model = tiny(family, **kwargs)
    torch.manual_seed(seed)
    for place, (name, config) in enumerate(configs.items()):
        if injected:
            model.add_adapter(config, name)
        elif place == 0:
            model = get_peft_model(model, config, name)
        else:
            model.add_adapter(name, config)
            model.set_adapter(name)
    return model
