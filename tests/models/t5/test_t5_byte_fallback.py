import random

from transformers import AutoTokenizer, T5Tokenizer
from transformers.testing_utils import TestCasePlus, require_sentencepiece, require_tokenizers


@require_sentencepiece
@require_tokenizers
class T5ByteFallbackTest(TestCasePlus):
    text = "the city győr 🦙 by 中 river"

    def train(self, byte_fallback):
        import sentencepiece

        rng, folder = random.Random(0), self.get_auto_remove_tmp_dir()
        lines = [" ".join(rng.choices("the grey city lies by your river".split(), k=9)) for _ in range(300)]
        options = {"vocab_size": 300, "hard_vocab_limit": False, "byte_fallback": byte_fallback, "minloglevel": 2}
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        train = sentencepiece.SentencePieceTrainer.train
        train(sentence_iterator=iter(lines), model_prefix=f"{folder}/spiece", **options, **ids)
        return folder, sentencepiece.SentencePieceProcessor(model_file=f"{folder}/spiece.model").encode(self.text)

    def test_bytes_are_sentencepieces_and_survive_saving(self):
        folder, expected = self.train(byte_fallback=True)
        first = T5Tokenizer.from_pretrained(folder)
        first.save_pretrained(f"{folder}/saved")
        for tokenizer in (first, AutoTokenizer.from_pretrained(f"{folder}/saved")):
            self.assertEqual(tokenizer.encode(self.text, add_special_tokens=False), expected)
            self.assertEqual(tokenizer.decode(expected), self.text)

    def test_a_vocabulary_without_bytes_keeps_its_unknown_token(self):
        folder, expected = self.train(byte_fallback=False)
        self.assertIn(2, expected)
        self.assertEqual(T5Tokenizer.from_pretrained(folder).encode(self.text, add_special_tokens=False), expected)
