"""Tiny models and one-step runs for the accumulation tests."""

import tempfile
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    EncoderDecoderConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    Wav2Vec2Config,
    Wav2Vec2ForCTC,
)
from transformers.testing_utils import TestCasePlus


LOGGER = "transformers.trainer_accumulation.loss_watch"
VOCAB, LENGTH, COUNT = 40, 12, "num_items_in_batch"
BERT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
BART = {"d_model": 16, "max_position_embeddings": 32}
PROPHETNET = {"hidden_size": 16, "max_position_embeddings": 32, "eps": 0.1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    PROPHETNET |= {f"num_{side}_layers": 1, f"num_{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
FULL = {"attention_type": "original_full"}
SWITCH = {"num_experts": 2, "router_jitter_noise": 0.0}

MODELS = {
    "bert": (AutoModelForMaskedLM, "bert", BERT),
    "bert_tagger": (AutoModelForTokenClassification, "bert", BERT | {"num_labels": VOCAB}),
    "big_bird": (AutoModelForMaskedLM, "big_bird", BERT | FULL | {"sep_token_id": 3}),
    "bigbird_pegasus": (AutoModelForSeq2SeqLM, "bigbird_pegasus", BART | FULL),
    "prophetnet": (AutoModelForSeq2SeqLM, "prophetnet", PROPHETNET),
    "bart": (AutoModelForSeq2SeqLM, "bart", BART),
    "bart_decoder": (AutoModelForCausalLM, "bart", BART),
    "t5": (AutoModelForSeq2SeqLM, "t5", T5),
    "mt5": (AutoModelForSeq2SeqLM, "mt5", T5),
    "umt5": (AutoModelForSeq2SeqLM, "umt5", T5),
    "longt5": (AutoModelForSeq2SeqLM, "longt5", T5),
    "switch_transformers": (AutoModelForSeq2SeqLM, "switch_transformers", T5 | SWITCH),
    "llama_classifier": (AutoModelForSequenceClassification, "llama", BERT | {"num_labels": VOCAB}),
    "llama": (AutoModelForCausalLM, "llama", BERT),
    "big_bird_decoder": (AutoModelForCausalLM, "big_bird", BERT | FULL | {"sep_token_id": 3, "is_decoder": True}),
}


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def masked_mean(logits, labels, kwargs):
    return cross_entropy(logits, labels, reduction="none").sum() / labels.ne(-100).sum()


def shortcut_without_labels(logits, labels, kwargs):
    return cross_entropy(logits, labels) if labels.ne(-100).any() else logits.sum() * 0


def divided_by(read):
    def loss(logits, labels, kwargs):
        return cross_entropy(logits, labels, reduction="sum") / read(kwargs.get(COUNT, labels.ne(-100).sum()))

    return loss


def rescaled_mean(logits, labels, kwargs):
    own = labels.ne(-100).sum()
    return cross_entropy(logits, labels) * (int(own) / int(kwargs.get(COUNT, own)))


LOSSES = {
    "plain": lambda x, y, _: cross_entropy(x, y),
    "shifted": lambda x, y, _: cross_entropy(x[:, :-1], y[:, 1:]),
    "class_weights": lambda x, y, _: cross_entropy(x, y, weight=torch.arange(1.0, VOCAB + 1)),
    "own_ignore_index": lambda x, y, _: cross_entropy(x, y.clamp(min=0), ignore_index=0),
    "masked_mean": masked_mean,
    "over_padding_too": lambda x, y, _: cross_entropy(x, y, reduction="none").mean(),
    "over_rows": lambda x, y, _: cross_entropy(x, y, reduction="none").view(y.shape).sum(1).mean(),
    "masked_regression": lambda x, y, _: F.mse_loss(x[..., 0][y != -100], y[y != -100].float()),
    "with_penalty": lambda x, y, kwargs: cross_entropy(x, y) + 0.1 * kwargs["weight"].square().sum(),
    "shortcut": shortcut_without_labels,
    "summed": lambda x, y, _: cross_entropy(x, y, reduction="sum"),
    "divides": divided_by(lambda count: count),
    "divides_by_item": divided_by(lambda count: count.item()),
    "divides_by_int": divided_by(int),
    "rescales": rescaled_mean,
    "logs_the_count": lambda x, y, kwargs: (int(kwargs.get(COUNT, 0)), cross_entropy(x, y))[1],
}


class Tagger(nn.Module):
    """A user's own model, whose loss is `loss(logits, labels, kwargs)`."""

    def __init__(self, loss, *layers):
        super().__init__()
        self.loss, self.layers = loss, nn.Sequential(nn.Embedding(VOCAB, VOCAB), *layers)

    def forward(self, input_ids, labels, **kwargs):
        logits = self.layers(input_ids)
        return {"loss": self.loss(logits, labels, {**kwargs, "weight": self.layers[0].weight}), "logits": logits}


class TaggerWithoutKwargs(Tagger):
    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels)


def make_ctc(reduction):
    convolutions = {"conv_dim": [8], "conv_kernel": [2], "conv_stride": [2], "num_conv_pos_embeddings": 4}
    drops = ["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"]
    options = {"ctc_loss_reduction": reduction, "apply_spec_augment": False, **dict.fromkeys(drops, 0.0)}
    return Wav2Vec2ForCTC(Wav2Vec2Config(**BERT, **convolutions, **options, vocab_size=VOCAB))


def make_model(name):
    torch.manual_seed(0)
    if name.removeprefix("no_kwargs_") in LOSSES:
        return (Tagger if name in LOSSES else TaggerWithoutKwargs)(LOSSES[name.removeprefix("no_kwargs_")])
    if name.startswith("ctc_"):
        return make_ctc(name.removeprefix("ctc_"))
    if name == "bert2bert":
        halves = [make_model("bert").config for _ in range(2)]
        config = EncoderDecoderConfig.from_encoder_decoder_configs(*halves, pad_token_id=0, decoder_start_token_id=0)
        return AutoModelForSeq2SeqLM.from_config(config)
    auto_class, model_type, sizes = MODELS[name]
    config = AutoConfig.for_model(model_type, vocab_size=VOCAB, pad_token_id=0, decoder_start_token_id=0, **sizes)
    for key in config.to_dict():
        if "drop" in key and isinstance(getattr(config, key), float):
            setattr(config, key, 0.0)
    return auto_class.from_config(config)


def make_rows(name=""):
    """Sixteen rows that hold between 2 and 12 labels each, or one each for a classifier."""
    generator = torch.Generator().manual_seed(0)
    input_ids, labels = torch.randint(4, VOCAB, (2, 16, LENGTH), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (16, 1), generator=generator).sort(dim=0).values
    labels = labels[:, 0] if name.endswith("classifier") else labels.masked_fill(torch.arange(LENGTH) >= lengths, -100)
    if name.startswith("ctc_"):
        return [{"input_values": torch.randn(64, generator=generator), "labels": label} for label in labels]
    if name.endswith("shortcut"):
        labels[:6] = -100
    return [{"input_ids": row, "labels": label} for row, label in zip(input_ids, labels)]


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def whole_batch(model, rows):
    """The loss and gradient of all `rows` at once, without `Trainer`."""
    loss = model.train()(**torch.utils.data.default_collate(rows))["loss"]
    loss.backward()
    gradient = flat_gradient(model)
    model.zero_grad()
    return loss.item(), gradient


class GradientRecorder(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradient = flat_gradient(model)


def one_step(
    model,
    rows,
    batch_size,
    steps,
    trainer_class=Trainer,
    compute_loss_func=None,
    collator=None,
    evaluate=True,
    **options,
):
    """The training loss, gradient and evaluation loss of a step that leaves the weights as they are."""
    recorder = GradientRecorder()
    # Trainer collects garbage when it starts, which would take longer than the step.
    with tempfile.TemporaryDirectory() as folder, patch("gc.collect"):
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=batch_size * steps,
            gradient_accumulation_steps=steps,
            train_sampling_strategy="sequential",
            max_steps=1,
            logging_steps=1,
            learning_rate=0.0,
            max_grad_norm=0.0,
            save_strategy="no",
            remove_unused_columns=False,
            prediction_loss_only=True,
            disable_tqdm=True,
            use_cpu=True,
            **options,
        )
        trainer = trainer_class(
            model, args, collator, train_dataset=rows, callbacks=[recorder], compute_loss_func=compute_loss_func
        )
        return trainer.train().training_loss, recorder.gradient, evaluate and trainer.evaluate(rows)["eval_loss"]


class AccumulationCase(TestCasePlus):
    def assert_same_step(self, actual, expected):
        self.assertAlmostEqual(actual[0] / expected[0], 1, delta=1e-5)
        self.assertLess((actual[1] - expected[1]).norm() / expected[1].norm(), 1e-4)
        if actual[2] is not False:
            self.assertAlmostEqual(actual[2] / expected[0], 1, delta=1e-5)

    def assert_accumulates(self, model, rows, **options):
        expected = whole_batch(model, rows)
        with self.assertNoLogs(LOGGER, "WARNING"):
            self.assert_same_step(one_step(model, rows, 4, 4, **options), expected)
