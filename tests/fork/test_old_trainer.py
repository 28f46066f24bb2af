"""Trainer's old keywords, and subclasses and callbacks with old signatures."""

import inspect

import pytest
import torch

from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertTokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    set_seed,
)
from transformers.old_spellings.notice import warn_once


pytestmark = pytest.mark.filterwarnings("ignore:Written for an older release")

ROWS = [{"input_ids": [i % 5, 2, i % 3], "labels": [i % 5, 2, 1]} for i in range(16)]
TOKENIZER = BertTokenizer()


@pytest.fixture
def build(tmp_path):
    warn_once.cache_clear()

    def build(cls=Trainer, arguments=None, **kwargs):
        set_seed(0)
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = BertConfig(vocab_size=5, hidden_size=12, num_hidden_layers=1, intermediate_size=8, **no_dropout)
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}
        args = Seq2SeqTrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings | (arguments or {}))
        return cls(BertForMaskedLM(config), args, train_dataset=ROWS, eval_dataset=ROWS, **kwargs)

    return build


def trained(trainer, **kwargs):
    trainer.train(**kwargs)
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters())


@pytest.mark.parametrize("cls", [Trainer, Seq2SeqTrainer])
def test_keywords(cls, build, tmp_path):
    with pytest.warns(FutureWarning, match="processing_class") as said:
        trainer = build(cls, tokenizer=TOKENIZER, prediction_loss_only=True)
    assert len(said) == 1
    assert trainer.tokenizer is trainer.processing_class is TOKENIZER and trainer.is_world_master()
    assert trainer.predict(ROWS).predictions is None
    trainer.save_model()
    assert (tmp_path / "tokenizer.json").is_file()
    with pytest.raises(ValueError, match="processing_class"):
        build(cls, tokenizer=TOKENIZER, processing_class=BertTokenizer())
    with pytest.raises(TypeError, match="tokeniser"):
        build(cls, tokeniser=TOKENIZER)


def test_tensorboard_writes_where_it_is_told(build, tmp_path):
    build(arguments={"logging_dir": tmp_path / "logs"}).train()
    (events,) = (tmp_path / "logs").iterdir()
    assert b"train/loss" in events.read_bytes()


def test_model_path_resumes_a_checkpoint_and_passes_over_a_plain_model(build, tmp_path):
    unbroken = trained(build(arguments={"save_steps": 1}))
    trainer = build()
    torch.nn.init.zeros_(trainer.model.bert.embeddings.position_embeddings.weight)
    assert torch.equal(trained(trainer, model_path=tmp_path / "checkpoint-1"), unbroken)

    trainer.save_model(tmp_path / "model")
    with pytest.warns(FutureWarning, match="step 0"):
        assert torch.equal(trained(build(), model_path=tmp_path / "model"), unbroken)
    with pytest.raises(ValueError, match="resume_from_checkpoint"):
        build().train(True, model_path=tmp_path / "checkpoint-1")


class Release3Loss(Trainer):
    def compute_loss(self, model, inputs):
        return model(**inputs)[0]


class LossMixin:
    def compute_loss(self, model, inputs, return_outputs=False):
        return super().compute_loss(model, inputs, return_outputs)


class Release4Loss(LossMixin, Seq2SeqTrainer):
    pass


class OldHooks(Trainer):
    def training_step(self, model, inputs):
        return super().training_step(model, inputs)

    @torch.no_grad()
    def prediction_step(self, model, inputs, prediction_loss_only):
        return super().prediction_step(model, inputs, prediction_loss_only)

    def log(self, logs):
        super().log({**logs, "mine": 1})

    def evaluate(self, eval_dataset=None):
        return super().evaluate(eval_dataset)

    def save_model(self, output_dir=None):
        super().save_model(output_dir)

    def _get_train_sampler(self):
        return super()._get_train_sampler()


@pytest.mark.parametrize("cls", [Release3Loss, Release4Loss, OldHooks])
def test_old_overrides_train_as_trainer_does_under_accumulation(cls, build):
    plain = build(arguments={"per_device_train_batch_size": 16})
    arguments = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "eval_strategy": "steps"}
    old = build(cls, arguments)
    with pytest.warns(FutureWarning, match="num_items_in_batch") as said:
        torch.testing.assert_close(trained(old), trained(plain))
    assert len({str(each.message) for each in said}) == len(said)
    assert old.state.log_history[0]["loss"] == pytest.approx(plain.state.log_history[0]["loss"], rel=1e-4)
    assert old.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)
    assert all("mine" in entry for entry in old.state.log_history) == (cls is OldHooks)


def test_callbacks_get_the_tokenizer(build):
    seen = []

    class Old(TrainerCallback):
        def on_train_begin(self, args, state, control, model, tokenizer, **kwargs):
            seen.append(tokenizer)

        def on_train_end(self, args, state, control, **kwargs):
            seen.append(kwargs["tokenizer"])

    with pytest.warns(FutureWarning, match="processing_class"):
        build(processing_class=TOKENIZER, callbacks=[Old()]).train()
    assert seen == [TOKENIZER, TOKENIZER]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_todays_script_sees_no_change(build):
    keywords = set()

    class Listener(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            keywords.update(kwargs)

    class Own(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tokenizer = "its own"

        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs)

    trainer = build(Own, processing_class=TOKENIZER, callbacks=[Listener()])
    trainer.train()
    assert (trainer.tokenizer, trainer.processing_class, trainer.loss_is_scaled_for_ga) == ("its own", TOKENIZER, None)
    assert "processing_class" in keywords and "tokenizer" not in keywords
    assert "tokenizer" not in inspect.signature(Trainer.__init__).parameters
