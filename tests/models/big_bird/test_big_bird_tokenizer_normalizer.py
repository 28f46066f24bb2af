from parameterized import parameterized

from transformers import BigBirdTokenizer
from transformers.testing_utils import TestCasePlus, require_sentencepiece, require_tokenizers


@require_sentencepiece
@require_tokenizers
class BigBirdNormalizerTest(TestCasePlus):
    @parameterized.expand(["nmt_nfkc", "nmt_nfkc_cf", "identity"])
    def test_text_is_normalized_as_sentencepiece_does(self, rule):
        import sentencepiece as spm

        folder = self.get_auto_remove_tmp_dir()
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(["the first line of a file", "a fine field", "of the last line"]),
            model_prefix=f"{folder}/spiece",
            vocab_size=18,
            normalization_rule_name=rule,
            minloglevel=2,
        )
        text = "The \ufb01rst line\nof\ta\u00a0file"
        expected = spm.SentencePieceProcessor(model_file=f"{folder}/spiece.model").encode(text)
        tokenizer = BigBirdTokenizer.from_pretrained(folder)
        tokenizer.save_pretrained(f"{folder}/saved")
        for each in (tokenizer, BigBirdTokenizer.from_pretrained(f"{folder}/saved")):
            self.assertEqual(each.encode(text, add_special_tokens=False), expected)
