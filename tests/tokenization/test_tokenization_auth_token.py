from pathlib import Path

from transformers import AutoTokenizer, BertTokenizer
from transformers.testing_utils import TestCasePlus, require_tokenizers


@require_tokenizers
class AuthTokenTest(TestCasePlus):
    def test_it_is_in_no_saved_file(self):
        source, copy = self.get_auto_remove_tmp_dir(), self.get_auto_remove_tmp_dir()
        (original := BertTokenizer()).save_pretrained(source)
        for kind in (AutoTokenizer, BertTokenizer):
            tokenizer = kind.from_pretrained(source, use_auth_token="hf_madeup")
            self.assertEqual(tokenizer.get_vocab(), original.get_vocab())
            files = tokenizer.save_pretrained(copy)
            self.assertEqual([file for file in files if b"hf_madeup" in Path(file).read_bytes()], [])
