"""Fine-tuning ProphetNet with a collator that asks `prepare_seq2seq_batch` for more tokens than the model takes."""

import numpy as np
import pytest

from transformers import (
    ProphetNetConfig,
    ProphetNetForConditionalGeneration,
    ProphetNetTokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    logging,
    set_seed,
)
from transformers.testing_utils import CaptureLogger


SUMMARIES = {"sun": "a dry warm day", "rain": "wet", "snow": "a cold day", "wind": "a wild wet cold day"}


@pytest.fixture
def tokenizer(tmp_path):
    words = sorted({word for pair in SUMMARIES.items() for word in " ".join(pair).split()})
    vocab = ["[PAD]", "[UNK]", "[SEP]", "[X_SEP]", "[MASK]", *words]
    (tmp_path / "vocab.txt").write_text("\n".join(vocab), encoding="utf-8")
    return ProphetNetTokenizer(str(tmp_path / "vocab.txt"))


def make_trainer(tokenizer, folder, rows, prepare_options, **options):
    def collate(examples):
        src, tgt = [row["src_texts"] for row in examples], [row["tgt_texts"] for row in examples]
        return tokenizer.prepare_seq2seq_batch(
            src, tgt_texts=tgt, max_length=1024, return_tensors="pt", **prepare_options
        )

    def compute_metrics(prediction):
        ids = np.where(prediction.predictions < 0, tokenizer.pad_token_id, prediction.predictions)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return {"exact_match": np.mean([text == row["tgt_texts"] for text, row in zip(texts, rows)])}

    set_seed(0)
    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"num_encoder_attention_heads": 2, "num_decoder_attention_heads": 2, "hidden_size": 32}
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}
    config = ProphetNetConfig(vocab_size=len(tokenizer), init_std=0.1, **sizes, **no_dropout)
    args = Seq2SeqTrainingArguments(folder, predict_with_generate=True, save_strategy="no", **options)
    return Seq2SeqTrainer(
        ProphetNetForConditionalGeneration(config),
        args,
        collate,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )


def test_texts_far_too_long_train_and_generate_with_one_warning(tokenizer, tmp_path):
    rows = [{"src_texts": "sun " * 2000, "tgt_texts": "dry " * 700}, {"src_texts": "rain", "tgt_texts": "wet"}]
    trainer = make_trainer(tokenizer, tmp_path, rows, {"max_target_length": 1024}, max_steps=2)
    logging.warning_once.cache_clear()
    with CaptureLogger(logging.get_logger("transformers.models.prophetnet")) as log:
        assert np.isfinite(trainer.train().training_loss)
        result = trainer.predict(rows, max_length=8, num_beams=2)
    assert len(log.out.splitlines()) == 1 and "512 source tokens and 510 label tokens" in log.out
    assert result.label_ids.shape == (2, 510)
    assert len(result.predictions) == 2 and np.isfinite(result.metrics["test_loss"])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_model_learns_to_generate_its_targets(tokenizer, tmp_path, smoothing):
    rows = [{"src_texts": f"{word} " * (2 + i), "tgt_texts": text} for i, (word, text) in enumerate(SUMMARIES.items())]
    prepare_options = {"max_target_length": 56}
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "generation_max_length": 10}
    options["label_smoothing_factor"] = smoothing
    trainer = make_trainer(tokenizer, tmp_path, rows, prepare_options, max_steps=40, learning_rate=1e-2, **options)
    trainer.train()
    assert trainer.evaluate()["eval_exact_match"] == 1
