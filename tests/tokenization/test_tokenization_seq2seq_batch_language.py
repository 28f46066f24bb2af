from parameterized import parameterized

from transformers import NllbTokenizer, SeamlessM4TTokenizer
from transformers.testing_utils import TestCasePlus, require_tokenizers


@require_tokenizers
class Seq2SeqBatchLanguageTest(TestCasePlus):
    @parameterized.expand(
        [
            (NllbTokenizer, ["deu_Latn", "ron_Latn"], ["deu_Latn", "ron_Latn"]),
            (SeamlessM4TTokenizer, ["deu", "ron"], ["__deu__", "__ron__"]),
        ]
    )
    def test_labels_have_the_code_of_the_target(self, tokenizer_class, languages, codes):
        vocab = {piece: index for index, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}
        tokenizer = tokenizer_class(vocab=vocab, additional_special_tokens=codes, model_max_length=64)
        batch = tokenizer.prepare_seq2seq_batch(["a"], languages[0], ["b a b a b"], languages[1], max_target_length=5)
        for key, code in zip(["input_ids", "labels"], codes):
            self.assertEqual(set(tokenizer.convert_ids_to_tokens(batch[key][0])) & set(codes), {code})
        self.assertEqual(len(batch["labels"][0]), 5)
        self.assertEqual(tokenizer(["a"])["input_ids"], batch["input_ids"])
