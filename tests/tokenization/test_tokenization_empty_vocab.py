import pytest

import transformers
from transformers import BertTokenizer, logging
from transformers.testing_utils import CaptureLogger


def warnings_of_loading(cls, folder):
    with CaptureLogger(logging.get_logger("transformers.tokenization_empty_vocab")) as log:
        cls.from_pretrained(folder)
    return log.out.splitlines()


@pytest.mark.parametrize("family", ["BigBird", "Bert", "T5", "Roberta", "Camembert", "MBart", "Splinter"])
def test_a_folder_without_the_vocabulary_warns_and_names_the_file(family, tmp_path):
    cls = getattr(transformers, f"{family}Tokenizer")
    (tmp_path / "my.model").touch()
    (warning,) = warnings_of_loading(cls, tmp_path)
    assert cls.vocab_files_names["vocab_file"] in warning


def test_an_empty_tokenizer_that_was_saved_warns(tmp_path):
    BertTokenizer().save_pretrained(tmp_path)
    assert len(warnings_of_loading(BertTokenizer, tmp_path)) == 1


def test_a_small_or_built_in_vocabulary_does_not(tmp_path):
    assert warnings_of_loading(transformers.ByT5Tokenizer, tmp_path) == []
    assert warnings_of_loading(transformers.EsmcTokenizer, tmp_path) == []
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    assert warnings_of_loading(BertTokenizer, tmp_path) == []
