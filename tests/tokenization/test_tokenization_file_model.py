import heapq
import json
from pathlib import Path

from parameterized import parameterized
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from transformers import AutoTokenizer, BigBirdTokenizer, T5Config, T5Tokenizer, XLMRobertaTokenizer
from transformers.testing_utils import TestCasePlus, require_sentencepiece, require_tokenizers


HEAP_LINES = [" ".join(line.split()) for line in Path(heapq.__file__).read_text("utf-8").splitlines() if line.strip()]
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}


@require_sentencepiece
@require_tokenizers
class FileModelTest(TestCasePlus):
    def pieces(self, **options):
        import sentencepiece

        self.folder = self.get_auto_remove_tmp_dir()
        self.path, options = f"{self.folder}/spiece.model", {"vocab_size": 400, "minloglevel": 2} | options
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(HEAP_LINES), model_prefix=self.path.removesuffix(".model"), **options
        )
        return sentencepiece.SentencePieceProcessor(model_file=self.path)

    def saved_class(self, tokenizer):
        tokenizer.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        loaded = AutoTokenizer.from_pretrained(folder)
        self.assertEqual((loaded(HEAP_LINES), loaded.get_vocab()), (tokenizer(HEAP_LINES), tokenizer.get_vocab()))
        return json.loads(Path(folder, "tokenizer_config.json").read_bytes())["tokenizer_class"]

    @parameterized.expand(
        [
            (T5Tokenizer, {}),
            (T5Tokenizer, {"model_type": "bpe", **T5_IDS}),
            (T5Tokenizer, {"model_type": "bpe", "byte_fallback": True}),
            (BigBirdTokenizer, {"model_type": "bpe"}),
        ]
    )
    def test_the_ids_are_sentencepieces(self, cls, options):
        pieces, texts = self.pieces(**options), [*HEAP_LINES[:80], "the 中 heap"]
        tokenizer = cls.from_pretrained(self.path)
        self.assertEqual(tokenizer(texts, add_special_tokens=False).input_ids, pieces.encode(texts))
        self.assertEqual(self.saved_class(tokenizer), "TokenizersBackend")

    def test_a_file_that_suits_its_class_keeps_it(self):
        self.pieces(**T5_IDS)
        self.assertEqual(self.saved_class(T5Tokenizer.from_pretrained(self.path)), "T5Tokenizer")

    def test_a_class_that_shifts_the_ids_still_does(self):
        pieces = self.pieces(model_type="bpe")
        ids = XLMRobertaTokenizer.from_pretrained(self.path).encode(HEAP_LINES[9], add_special_tokens=False)
        self.assertEqual(ids, [index + 1 for index in pieces.encode(HEAP_LINES[9])])

    @parameterized.expand(
        [(T5Tokenizer, {"model_type": "word"}), (XLMRobertaTokenizer, {"model_type": "bpe", "bos_id": -1})]
    )
    def test_a_class_that_cannot_follow_refuses(self, cls, options):
        self.pieces(**options)
        with self.assertRaisesRegex(ValueError, "cannot follow"):
            cls.from_pretrained(self.path)

    def test_a_tokenizer_json_of_another_algorithm(self):
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<pad>", "</s>"], show_progress=False)
        backend.train_from_iterator(HEAP_LINES, trainer)
        T5Config().save_pretrained(folder := self.get_auto_remove_tmp_dir())
        backend.save(f"{folder}/tokenizer.json")
        tokenizer, text = AutoTokenizer.from_pretrained(folder), f"{HEAP_LINES[9]} 中"
        self.assertEqual(tokenizer.encode(text), [*backend.encode(text).ids, 2])
        self.assertEqual(self.saved_class(tokenizer), "TokenizersBackend")
