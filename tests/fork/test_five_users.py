"""Five users' scripts, with tiny models."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece as spm
import torch
from datasets import Dataset
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    BartTokenizerFast,
    BigBirdConfig,
    BigBirdForMaskedLM,
    BigBirdTokenizer,
    DataCollatorForBartDenoisingLM,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    ProphetNetConfig,
    ProphetNetForConditionalGeneration,
    ProphetNetTokenizer,
    RobertaConfig,
    RobertaForMaskedLM,
    RobertaTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    T5Tokenizer,
    Trainer,
    TrainingArguments,
    logging,
    set_seed,
)
from transformers.testing_utils import CaptureLogger, slow


PARAGRAPHS = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
TEXTS = [text for text in PARAGRAPHS if 60 < len(text) < 120 and text.isascii()][:64]
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A folder with the corpus, and the vocabularies that its owner trained on it."""
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text("\n".join(TEXTS))
    spm.SentencePieceTrainer.train(input="corpus.txt", model_prefix="my", vocab_size=200, minloglevel=2)
    bpe, word_piece = ByteLevelBPETokenizer(), BertWordPieceTokenizer()
    bpe.train("corpus.txt", 350, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    word_piece.train("corpus.txt", 300, show_progress=False, special_tokens=["[PAD]", "[UNK]", "[SEP]", "[X_SEP]"])
    bpe.save_model(".")
    word_piece.save_model(".")
    set_seed(0)


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def read_lines(tokenizer, file, max_length):
    lines = Dataset.from_dict({"text": Path(file).read_text().splitlines()})
    return lines.map(lambda row: tokenizer(row["text"], truncation=True, max_length=max_length), remove_columns="text")


def test_the_port_of_the_flax_t5_script_has_the_same_loss_under_accumulation():
    @dataclass
    class DataArguments:
        max_seq_length: int = 512
        overwrite_output_dir: bool = False

    class OwnT5(T5ForConditionalGeneration):
        def forward(self, input_ids, labels, **kwargs):
            return super().forward(input_ids=input_ids, labels=labels, **kwargs)

    def main(flags):
        parser = HfArgumentParser((DataArguments, TrainingArguments))
        data_args, training_args = parser.parse_args_into_dataclasses(flags.split())
        if os.path.exists(training_args.output_dir) and not data_args.overwrite_output_dir:
            raise FileExistsError(training_args.output_dir)
        set_seed(training_args.seed)
        tokenizer = T5Tokenizer("my.model", extra_ids=4)
        ids = sum(tokenizer(TEXTS)["input_ids"], [])
        rows = [{"input_ids": row} for row in torch.tensor(ids).split(data_args.max_seq_length)[:32]]

        def collate(examples):
            batch = torch.stack([example["input_ids"] for example in examples])
            sentinel = torch.full((len(batch), 1), tokenizer.convert_tokens_to_ids("<extra_id_0>"))
            inputs = torch.cat([batch[:, :4], sentinel, batch[:, 7:]], dim=1)
            return {"input_ids": inputs, "labels": torch.cat([sentinel, batch[:, 4:7]], dim=1)}

        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        model = OwnT5(T5Config(vocab_size=len(tokenizer), **sizes))
        trainer = Trainer(model, training_args, collate, rows, rows, processing_class=tokenizer)
        trainer.train()
        return trainer

    flags = "--output_dir out --max_seq_length 16 --do_train --do_eval --optim adafactor --learning_rate 0.02"
    flags += " --max_steps 6 --eval_strategy steps --logging_steps 3 --warmup_steps 0.3"
    whole = main(f"{flags} --per_device_train_batch_size 8")
    with pytest.raises(FileExistsError):
        main(flags)
    halves = main(f"{flags} --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --overwrite_output_dir")

    assert "Adafactor" in type(halves.optimizer.optimizer).__name__
    assert logged(halves, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-3)
    assert logged(halves, "eval_loss")[6] < logged(halves, "eval_loss")[3]


def test_phonemizing_on_the_fly_resumes_without_doing_it_again():
    tokenizer = BartTokenizerFast(vocab_file="vocab.json", merges_file="merges.txt")
    assert tokenizer.decode(tokenizer.encode(TEXTS[0]), skip_special_tokens=True) == TEXTS[0]

    def main(checkpoint):
        noise, phonemized = DataCollatorForBartDenoisingLM(tokenizer, max_length=128, seed=0), []

        def encode(batch):
            phonemized.extend(batch["text"])
            return noise({"text": [text.lower().replace("th", "T").replace("c", "k") for text in batch["text"]]})

        dataset = Dataset.from_dict({"text": TEXTS})
        dataset.set_transform(encode)
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        model = BartForConditionalGeneration(BartConfig(vocab_size=len(tokenizer), d_model=16, **sizes))
        training_args = TrainingArguments(
            output_dir="out",
            num_train_epochs=1,
            per_device_train_batch_size=4,
            save_steps=14,
            remove_unused_columns=False,
            prediction_loss_only=True,
        )
        trainer = Trainer(model, training_args, DataCollatorForSeq2Seq(tokenizer), dataset)
        trainer.train(resume_from_checkpoint=checkpoint)
        return torch.nn.utils.parameters_to_vector(model.parameters()), len(phonemized)

    unbroken, _ = main(None)
    resumed, phonemized = main("out/checkpoint-14")
    assert torch.equal(resumed, unbroken)
    assert 2 * 4 <= phonemized <= 3 * 4


def test_the_tutorial_says_where_it_trains_and_what_the_bar_is(capsys):
    tokenizer = RobertaTokenizerFast.from_pretrained(".", model_max_length=32)
    dataset = read_lines(tokenizer, "corpus.txt", tokenizer.model_max_length)
    training_args = TrainingArguments(
        output_dir="out",
        num_train_epochs=1,
        per_device_train_batch_size=16,
        eval_strategy="steps",
        logging_steps=2,
        save_total_limit=2,
        prediction_loss_only=True,
    )
    trainer = Trainer(
        model=RobertaForMaskedLM(RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=34, **ENCODER)),
        args=training_args,
        data_collator=DataCollatorForLanguageModeling(tokenizer=tokenizer, mlm=True, mlm_probability=0.15),
        train_dataset=dataset,
        eval_dataset=dataset,
    )
    with CaptureLogger(logging.get_logger()) as log:
        trainer.train()

    assert f"Training on {training_args.device.type}" in log.out
    assert "Training:" in capsys.readouterr().err
    assert list(logged(trainer, "eval_loss")) == list(range(2, 64 // training_args.train_batch_size + 1, 2))


def test_prophetnet_is_fine_tuned_on_texts_that_are_too_long():
    tokenizer = ProphetNetTokenizer(vocab_file="vocab.txt")
    rows = [{"src_texts": " ".join(TEXTS), "tgt_texts": TEXTS[0]}, {"src_texts": TEXTS[1], "tgt_texts": TEXTS[2]}]
    widths = set()

    def collate(batch):
        encoding = tokenizer.prepare_seq2seq_batch(
            [row["src_texts"] for row in batch],
            tgt_texts=[row["tgt_texts"] for row in batch],
            max_length=1024,
            max_target_length=12,
            return_tensors="pt",
        )
        widths.add(encoding["input_ids"].shape[1])
        return encoding.data

    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    sizes |= {"num_encoder_attention_heads": 2, "num_decoder_attention_heads": 2, "hidden_size": 16}
    model = ProphetNetForConditionalGeneration(ProphetNetConfig(vocab_size=len(tokenizer), **sizes))
    settings = {"output_dir": "out", "eval_strategy": "steps", "max_steps": 4}
    settings |= {"predict_with_generate": True, "logging_steps": 2, "learning_rate": 0.01}
    Path("settings.json").write_text(json.dumps(settings | {"generation_max_length": 4}))
    (training_args,) = HfArgumentParser(Seq2SeqTrainingArguments).parse_json_file("settings.json")
    trainer = Seq2SeqTrainer(model, training_args, collate, rows, rows, processing_class=tokenizer)
    trainer.train()

    assert widths == {512}
    assert logged(trainer, "eval_loss")[4] < logged(trainer, "eval_loss")[2]
    assert len(trainer.predict(rows, max_length=4).predictions) == 2


def test_big_bird_stays_sparse_on_its_own_sentencepiece_model():
    tokenizer = BigBirdTokenizer("my.model")
    pieces = spm.SentencePieceProcessor(model_file="my.model")
    assert tokenizer.encode(TEXTS[0], add_special_tokens=False) == pieces.encode(TEXTS[0])

    Path("documents.txt").write_text("\n".join([TEXTS[0], " ".join(TEXTS)] * 2))
    dataset = read_lines(tokenizer, "documents.txt", 1000)
    config = BigBirdConfig(vocab_size=len(tokenizer), attention_type="block_sparse", **ENCODER)
    model, batches = BigBirdForMaskedLM(config), []
    model.bert.encoder.layer[0].register_forward_pre_hook(
        lambda _, args, kwargs: batches.append((args[0].shape[1], kwargs["band_mask"] is not None)), with_kwargs=True
    )
    training_args = TrainingArguments(output_dir="out", num_train_epochs=2, per_device_train_batch_size=1)
    collator = DataCollatorForLanguageModeling(tokenizer=tokenizer, mlm=True)
    trainer = Trainer(
        model=model, args=training_args, data_collator=collator, train_dataset=dataset, processing_class=tokenizer
    )
    assert np.isfinite(trainer.train().training_loss)
    trainer.save_model()

    assert len(batches) == 8 and {is_sparse for width, is_sparse in batches if width == 1024} == {True}
    assert batches.index(min(batches)) < len(batches) - 1 - batches[::-1].index((1024, True))
    assert BigBirdTokenizer.from_pretrained("out").encode(TEXTS[0]) == tokenizer.encode(TEXTS[0])


@slow
def test_stock_opens_what_a_script_saved(run_stock):
    tokenizer = BigBirdTokenizer(vocab_file="my.model")
    training_args = TrainingArguments("out", per_device_train_batch_size=1)
    model = BigBirdForMaskedLM(BigBirdConfig(vocab_size=len(tokenizer), **ENCODER))
    Trainer(model, training_args, processing_class=tokenizer).save_model()
    in_stock = run_stock(
        "import sys, torch, transformers\n"
        "print(torch.load('out/training_args.bin', weights_only=False).per_device_train_batch_size)\n"
        "print(transformers.BigBirdTokenizer.from_pretrained('out').encode(sys.argv[1]))",
        TEXTS[0],
    )
    assert in_stock.splitlines() == ["1", str(tokenizer.encode(TEXTS[0]))]
