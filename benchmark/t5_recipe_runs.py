"""One pretraining run of a recipe, measured. `t5_recipes.py` is made of these."""

import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from transformers import (
    CorpusArguments,
    DataCollatorForT5MLM,
    PrinterCallback,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    compute_input_and_target_lengths,
    load_text_corpus,
    pack_corpus,
    set_seed,
    train_t5_tokenizer,
)


VOCABULARY, INPUT_LENGTH, BATCH, EVAL_ROWS = 2100, 64, 16, 1024
V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4},
    "mini": {"d_model": 256, "d_kv": 64, "d_ff": 512, "num_layers": 2, "num_heads": 4, **V1_1},
    "small": {"d_model": 512, "d_kv": 64, "d_ff": 1024, "num_layers": 4, "num_heads": 8, **V1_1},
}
FLAX_RECIPE: dict[str, Any] = {"optim": "adafactor", "optim_args": "scale_parameter=True", "max_grad_norm": 0.0}
# Every recipe decays linearly to zero, and clips gradients at a norm of 1 unless it says otherwise.
RECIPES: dict[str, dict[str, Any]] = {
    "flax": FLAX_RECIPE,
    "adafactor": {**FLAX_RECIPE, "warmup_steps": 0.05},
    "adamw_rms": {"optim": "adamw_rms", "warmup_steps": 0.05},
    "muon": {"optim": "muon", "warmup_steps": 0.05, "weight_decay": 0.1},
    "muon_scaled": {"optim": "muon", "optim_args": "scale_parameter=True", "warmup_steps": 0.05, "weight_decay": 0.01},
}


@dataclass(frozen=True)
class Run:
    size: str
    recipe: str
    rate: float
    steps: int
    seed: int = 0

    @classmethod
    def parse(cls, text: str) -> "Run":
        size, recipe, rate, steps, seed = text.split(":")
        if size not in SIZES or recipe not in RECIPES:
            raise ValueError(text)
        return cls(size, recipe, float(rate), int(steps), int(seed))


@dataclass
class Data:
    tokenizer: Any
    train: list[dict[str, Any]]
    validation: dict[str, torch.Tensor]


def prepare(folder: Path) -> Data:
    """Train on WikiText-2's `test.txt` and evaluate on rows spread over its `valid.txt`, with fixed masks."""
    files = CorpusArguments(train_file=[str(folder / "test.txt")], validation_file=[str(folder / "valid.txt")])
    corpus = load_text_corpus(files)
    tokenizer = train_t5_tokenizer(corpus.train, VOCABULARY)
    packed = pack_corpus(corpus, tokenizer, compute_input_and_target_lengths(INPUT_LENGTH, 0.15, 3.0)[0])
    rows = list(packed.validation)
    validation = DataCollatorForT5MLM(tokenizer, seed=0)(rows[:: max(1, len(rows) // EVAL_ROWS)][:EVAL_ROWS])
    return Data(tokenizer, list(packed.train), dict(validation))


def mean_loss(model: Any, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    batches = zip(inputs.to(model.device).split(128), labels.to(model.device).split(128))
    return sum(model(input_ids=x, labels=y).loss.item() * len(x) for x, y in batches) / len(inputs)


def largest_attention_logit(model: Any, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    """The largest magnitude of query times key, over all layers, heads and positions."""
    projections: dict[str, list[torch.Tensor]] = defaultdict(list)
    hooks = [
        module.register_forward_hook(lambda _, __, output, kind=name[-1]: projections[kind].append(output))
        for name, module in model.named_modules()
        if name.endswith((".q", ".k"))
    ]
    mean_loss(model, inputs, labels)
    for hook in hooks:
        hook.remove()
    heads = {kind: [x.unflatten(-1, (-1, model.config.d_kv)).float() for x in xs] for kind, xs in projections.items()}
    return max(torch.einsum("bqhd,bkhd->bhqk", q, k).abs().max().item() for q, k in zip(heads["q"], heads["k"]))


class Recorder(TrainerCallback):
    """Looks at the model's attention `count` times, and takes its loss at the last."""

    def __init__(self, validation: dict[str, torch.Tensor], count: int) -> None:
        self.inputs, self.labels, self.count = validation["input_ids"], validation["labels"], count
        self.curve: list[dict[str, float]] = []

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step * self.count % state.max_steps >= self.count:
            return
        model = kwargs["model"].eval()
        point = {
            "step": state.global_step,
            "logit": largest_attention_logit(model, self.inputs[:64], self.labels[:64]),
        }
        if state.global_step == state.max_steps:
            point["loss"] = mean_loss(model, self.inputs, self.labels)
        self.curve.append(point)


def measure(run: Run, data: Data, device: str, evaluations: int) -> dict[str, Any]:
    set_seed(run.seed)
    model = T5ForConditionalGeneration(T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, **SIZES[run.size]))
    if device == "cpu":
        model.enable_fast_training()
    recorder = Recorder(data.validation, evaluations)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            learning_rate=run.rate,
            max_steps=run.steps,
            seed=run.seed,
            per_device_train_batch_size=BATCH,
            dataloader_drop_last=True,
            use_cpu=device == "cpu",
            bf16=device == "cuda",
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            **RECIPES[run.recipe],
        )
        collator = DataCollatorForT5MLM(data.tokenizer, seed=run.seed)
        trainer = Trainer(model, args, collator, train_dataset=data.train, callbacks=[recorder])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    with torch.no_grad():
        gain = mean_loss(model.eval(), recorder.inputs.roll(1, 0), recorder.labels) - recorder.curve[-1]["loss"]
    return {"run": asdict(run), "device": device, "curve": recorder.curve, "context_gain": gain}
