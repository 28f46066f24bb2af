"""The datasets, the optimizer and the tokenizer methods of release 4."""

import pytest
import torch

from transformers import AdamW, BertTokenizer, LineByLineTextDataset, MBart50Tokenizer, TextDataset, optimization


pytestmark = pytest.mark.filterwarnings("ignore:Written for an older release")

CLS, SEP, A, B, C = 2, 3, 5, 6, 7


@pytest.fixture
def tokenizer():
    return BertTokenizer({name: i for i, name in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] a b c".split())})


def test_text_datasets(tokenizer, tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("a b c a\n \n\nb\nc a\n")
    lines = LineByLineTextDataset(tokenizer, file, block_size=5)
    assert [row["input_ids"].tolist() for row in lines] == [[CLS, A, B, C, SEP], [CLS, B, SEP], [CLS, C, A, SEP]]
    assert [row.tolist() for row in TextDataset(tokenizer, file, block_size=5)] == [[CLS, A, B, C, SEP]] * 2
    for block_size in (2, 10):
        with pytest.raises(ValueError, match="block_size"):
            TextDataset(tokenizer, file, block_size)


@pytest.mark.parametrize("correct_bias, step", [(True, 1.0), (False, 0.1 / 0.001**0.5)])
def test_adamw_has_no_decay_and_can_leave_out_the_bias_correction(correct_bias, step):
    weight = torch.nn.Parameter(torch.tensor([100.0]))
    weight.grad = torch.tensor([3.0])
    AdamW([weight], lr=1.0, correct_bias=correct_bias).step()
    assert weight.item() == pytest.approx(100 - step, abs=1e-3)
    assert optimization.AdamW is AdamW


def test_encoding_methods(tokenizer):
    assert tokenizer.encode_plus("a", "b", max_length=6, pad_to_max_length=True).input_ids == [CLS, A, SEP, B, SEP, 0]
    assert tokenizer.encode("a b c", max_length=4, pad_to_max_length=True) == [CLS, A, B, SEP]
    batch = tokenizer.batch_encode_plus([("a", "b"), ("c", "a b")], pad_to_max_length=True)
    assert batch.input_ids == [[CLS, A, SEP, B, SEP, 0], [CLS, C, SEP, A, B, SEP]]
    batch = tokenizer.prepare_seq2seq_batch(["a"], ["b c"], max_target_length=3, src_lang="en_XX")
    assert (batch.input_ids, batch.labels) == ([[CLS, A, SEP]], [[CLS, B, SEP]])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<x>"]})
    assert (tokenizer.additional_special_tokens, tokenizer.additional_special_tokens_ids) == (["<x>"], [8])


def test_as_target_tokenizer_switches_the_language_and_back():
    tokenizer = MBart50Tokenizer(src_lang="en_XX", tgt_lang="ro_RO")
    source, target = tokenizer("a"), tokenizer(text_target="a")
    with pytest.raises(KeyError), tokenizer.as_target_tokenizer():
        assert tokenizer("a") == target != source
        raise KeyError
    assert tokenizer("a") == source
