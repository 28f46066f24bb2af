from transformers import MBart50Tokenizer
from transformers.testing_utils import TestCasePlus, require_tokenizers


@require_tokenizers
class MBart50AddedLanguageTest(TestCasePlus):
    def test_an_added_code_comes_first_after_loading(self):
        tokenizer = MBart50Tokenizer()
        tokenizer.add_tokens(["hu_HU"], special_tokens=True)
        tokenizer.src_lang = "hu_HU"
        tokenizer.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        loaded = MBart50Tokenizer.from_pretrained(folder)
        self.assertEqual([loaded.encode("a")[0], loaded.lang_code_to_id["hu_HU"]], [len(tokenizer) - 1] * 2)
