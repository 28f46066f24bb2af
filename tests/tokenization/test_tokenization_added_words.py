from parameterized import parameterized
from tokenizers import pre_tokenizers

from transformers import GPT2Tokenizer
from transformers.testing_utils import TestCasePlus, require_tokenizers


@require_tokenizers
class AddedWordsTest(TestCasePlus):
    def tokenizer_with(self, *words):
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = GPT2Tokenizer(vocab={letter: index for index, letter in enumerate(letters)}, merges=[])
        tokenizer.add_tokens(list(words))
        tokenizer.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        return GPT2Tokenizer.from_pretrained(folder)

    @parameterized.expand([("café",), ("đi",), ("đường",), ("größe",), ("plain",)])
    def test_an_added_word_comes_back(self, word):
        tokenizer, text = self.tokenizer_with(word), f"a {word} ő{word}"
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        self.assertEqual(ids.count(len(tokenizer) - 1), 2)
        self.assertEqual(tokenizer.decode(ids, skip_special_tokens=True), text)
        self.assertEqual(tokenizer.decode(ids), text + tokenizer.eos_token)

    def test_a_word_that_is_spelled_in_bytes_decodes_as_bytes(self):
        tokenizer = self.tokenizer_with("ĠcafÃ©")
        self.assertEqual(tokenizer.decode([len(tokenizer) - 1]), " café")
