from pathlib import Path

from parameterized import parameterized

import transformers
from transformers import BertTokenizer, ByT5Tokenizer, EsmcTokenizer, logging
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_tokenizers


@require_tokenizers
class EmptyVocabTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())

    def warnings_of_loading(self, cls):
        with CaptureLogger(logging.get_logger("transformers.tokenization_empty_vocab")) as log:
            cls.from_pretrained(self.folder)
        return log.out.splitlines()

    @parameterized.expand(["BigBird", "Bert", "T5", "Roberta", "Camembert", "MBart", "Splinter"])
    def test_a_folder_without_the_vocabulary_warns_and_names_the_file(self, family):
        cls = getattr(transformers, f"{family}Tokenizer")
        (self.folder / "my.model").touch()
        (warning,) = self.warnings_of_loading(cls)
        self.assertIn(cls.vocab_files_names["vocab_file"], warning)

    def test_an_empty_tokenizer_that_was_saved_warns(self):
        BertTokenizer().save_pretrained(self.folder)
        self.assertEqual(len(self.warnings_of_loading(BertTokenizer)), 1)

    def test_a_small_or_built_in_vocabulary_does_not(self):
        self.assertEqual(self.warnings_of_loading(ByT5Tokenizer), [])
        self.assertEqual(self.warnings_of_loading(EsmcTokenizer), [])
        (self.folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n", encoding="utf-8")
        self.assertEqual(self.warnings_of_loading(BertTokenizer), [])
