"""A streamed corpus under Trainer, and a trained tokenizer under stock transformers."""

import json
from unittest.mock import patch

import torch

from tests.models.t5.test_t5_tokenizer_training import arbitrary_texts
from tests.trainer.ranks_helper import on_ranks
from tests.utils.corpus_helper import make_documents
from transformers import (
    ByT5Tokenizer,
    CorpusArguments,
    T5Config,
    Trainer,
    TrainingArguments,
    load_text_corpus,
    pack_corpus,
    train_t5_tokenizer,
)
from transformers.data.corpus.blocks import Block
from transformers.data.corpus.tokenizing import DocumentEncoder


LENGTH = 128
BATCH = 50


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.rows = []

    def forward(self, input_ids):
        self.rows += map(tuple, input_ids.tolist())
        return {"loss": self.weight * input_ids.float().mean()}


def write_corpus(folder, count):
    (folder / "train.txt").write_text("\n".join(make_documents(count)), encoding="utf-8")
    (folder / "valid.txt").write_text("held out " * LENGTH, encoding="utf-8")


def make_trainer(folder, **options):
    flags = CorpusArguments(
        train_file=folder / "train.txt", validation_file=folder / "valid.txt", streaming=True, shuffle_buffer_size=64
    )
    stream = pack_corpus(load_text_corpus(flags), ByT5Tokenizer(), LENGTH, flags).train
    args = TrainingArguments(
        str(folder / "out"), per_device_train_batch_size=BATCH, use_cpu=True, disable_tqdm=True, **options
    )
    return Trainer(Recorder(), args, train_dataset=stream)


def test_a_late_resume_is_exact_and_redoes_only_what_was_in_flight(tmp_path):
    write_corpus(tmp_path, 24_000)
    whole = make_trainer(tmp_path, max_steps=162, save_steps=160)
    whole.train()
    assert len(set(whole.model.rows)) == 162 * BATCH

    resumed = make_trainer(tmp_path, max_steps=162, save_steps=160)
    with (
        patch.object(DocumentEncoder, "_encode", autospec=True, side_effect=DocumentEncoder._encode) as encode,
        patch.object(Block, "documents", autospec=True, side_effect=Block.documents) as read,
    ):
        resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-160"))
    assert resumed.model.rows == whole.model.rows[160 * BATCH :]
    # Four shards are open at a time. Each redoes one batch of about 256 sequences, and may start the next.
    assert encode.call_count <= 8
    bytes_read = sum(call.args[0].span[1] - call.args[0].span[0] for call in read.call_args_list)
    assert bytes_read < 0.35 * 160 * BATCH * LENGTH


def test_workers_resume_exactly_in_a_later_epoch(tmp_path):
    write_corpus(tmp_path, 1500)
    options = {"max_steps": 24, "save_steps": 20, "dataloader_num_workers": 2}
    whole, resumed = make_trainer(tmp_path, **options), make_trainer(tmp_path, **options)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-20"))
    assert whole.state.epoch > 1
    assert resumed.model.rows and resumed.model.rows == whole.model.rows[-len(resumed.model.rows) :]
    assert torch.equal(resumed.model.weight, whole.model.weight)


def rows_with_and_without_dispatch(folder):
    flags = {"max_steps": 10, "save_strategy": "no", "dataloader_num_workers": 2}
    found = []
    for dispatch in (True, False):
        trainer = make_trainer(folder, **flags, accelerator_config={"dispatch_batches": dispatch})
        trainer.train()
        found.append(trainer.model.rows)
    return found


def test_ranks_share_one_file_without_repeating_a_row(tmp_path):
    write_corpus(tmp_path, 3000)
    for shares in zip(*on_ranks(2, rows_with_and_without_dispatch, tmp_path)):
        rows = [tuple(row) for share in shares for row in share]
        assert len(set(rows)) == len(rows) == 2 * 10 * BATCH


def test_stock_loads_trained_tokenizers(tmp_path, run_stock):
    texts = ["The ﬁrst  cafe\u0301 <extra_id_0> walks\tover 中 <extra_id_99></s>", *arbitrary_texts(200)]
    (tmp_path / "texts.json").write_text(json.dumps(texts), encoding="utf-8")
    tokenizers = [train_t5_tokenizer(make_documents(300), 400, lossless=lossless) for lossless in (False, True)]
    for index, tokenizer in enumerate(tokenizers):
        tokenizer.save_pretrained(tmp_path / str(index))
        T5Config().save_pretrained(tmp_path / str(index))
    code = """if True:
        import json, sys, transformers
        texts = json.load(open(f"{sys.argv[1]}/texts.json"))
        tokenizers = [transformers.AutoTokenizer.from_pretrained(f"{sys.argv[1]}/{index}") for index in range(2)]
        ids = [tokenizer(texts).input_ids for tokenizer in tokenizers]
        print(json.dumps([ids, [tokenizers[1].decode(row[:-1]) for row in ids[1]]]))
    """
    assert json.loads(run_stock(code, tmp_path)) == [[tokenizer(texts).input_ids for tokenizer in tokenizers], texts]
