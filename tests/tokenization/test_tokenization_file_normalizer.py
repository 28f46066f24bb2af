from parameterized import parameterized
from tokenizers import normalizers, pre_tokenizers

from transformers import AutoTokenizer, BertTokenizer, T5Tokenizer, TokenizersBackend
from transformers.testing_utils import TestCasePlus, require_tokenizers


@require_tokenizers
class FileNormalizerTest(TestCasePlus):
    @parameterized.expand(
        [
            ("normalizer", normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]), "THE", ["▁the"]),
            ("normalizer", normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents()]), "thé", ["▁the"]),
            (
                "pre_tokenizer",
                pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)]),
                "12",
                ["▁", "1", "2"],
            ),
        ]
    )
    def test_the_files_steps_hold(self, name, step, text, tokens):
        pieces = ["<pad>", "</s>", "<unk>", "▁", "▁the", "1", "2", "12"]
        tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=2)
        setattr(tokenizer.backend_tokenizer, name, step)
        tokenizer.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        loaded = AutoTokenizer.from_pretrained(folder)
        loaded.save_pretrained(folder)
        again = AutoTokenizer.from_pretrained(folder)
        self.assertEqual((loaded.tokenize(text), type(loaded), type(again)), (tokens, T5Tokenizer, TokenizersBackend))
        self.assertEqual(again(f"{text} <extra_id_1>"), tokenizer(f"{text} <extra_id_1>"))

    def test_an_argument_wins_over_the_file(self):
        tokenizer = BertTokenizer(vocab={name: index for index, name in enumerate(["[UNK]", "the", "The"])})
        tokenizer.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        self.assertEqual(BertTokenizer.from_pretrained(folder).tokenize("The"), ["the"])
        self.assertEqual(BertTokenizer.from_pretrained(folder, do_lower_case=False).tokenize("The"), ["The"])
