import copy
import runpy
from pathlib import Path

from parameterized import parameterized
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.utils.corpus_helper import CorpusTestCase, make_documents
from transformers import (
    AutoTokenizer,
    BertTokenizer,
    ByT5Tokenizer,
    PreTrainedTokenizerFast,
    T5Tokenizer,
    measure_tokenizer_fit,
    token_byte_lengths,
)
from transformers.testing_utils import CaptureStd, require_sentencepiece


PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁river", "▁café", "s", "▁<extra_id_0>"]
TOKENIZER = T5Tokenizer(vocab=[(piece, -1.0) for piece in PIECES], extra_ids=0)
SCRIPT = Path(__file__).parents[2] / "examples" / "pytorch" / "train_t5_tokenizer.py"


class TokenizerFitTest(CorpusTestCase):
    def test_figures(self):
        fit = measure_tokenizer_fit(TOKENIZER, ["river rivers", "", "café"], model_vocab_size=36)
        self.assertEqual((fit.words, fit.tokens_per_word, fit.unknown_share, fit.warnings), (3, 4 / 3, 0, []))
        self.assertIn("1.33 tokens per word", fit.summary())

    def test_unknown_characters_warn(self):
        with self.assertLogs("transformers.data.tokenizer_fit", "WARNING") as logs:
            fit = measure_tokenizer_fit(TOKENIZER, ["river река river"])
        self.assertEqual(fit.unknown_share, 1 / 4)
        self.assertEqual((fit.lost_characters, len(logs.output)), (dict.fromkeys("река", 1), 1))

    def test_a_long_unknown_run_counts_by_its_characters(self):
        fit = measure_tokenizer_fit(TOKENIZER, ["river " * 200 + "中" * 100])
        self.assertEqual((round(fit.unknown_share, 3), fit.lost_share, len(fit.warnings)), (0.005, 1 / 11, 1))

    def test_case_is_no_loss_and_accents_are(self):
        tokenizer = BertTokenizer(vocab={name: index for index, name in enumerate(["[UNK]", "[SEP]", "cafe", ","])})
        fit = measure_tokenizer_fit(tokenizer, ["Cafe, CAFE cafe"])
        self.assertEqual((fit.lost_share, fit.lost_space_share), (0, 0))
        fit = measure_tokenizer_fit(tokenizer, ["cafe café cafe"])
        self.assertEqual((fit.lost_characters, fit.lost_space_share), ({"é": 1}, 0))
        self.assertEqual(measure_tokenizer_fit(TOKENIZER, ["rivers riverS"]).lost_characters, {"S": 1})

    def test_a_letter_from_add_tokens_moves_spaces(self):
        tokenizer = copy.deepcopy(TOKENIZER)
        tokenizer.add_tokens(["ő"])
        fit = measure_tokenizer_fit(tokenizer, ["river river river river riverőriver"])
        self.assertEqual((fit.lost_share, fit.lost_space_share, len(fit.warnings)), (0, 1 / 4, 1))

    def test_literal_unk_is_not_held_against_the_tokenizer(self):
        fit = measure_tokenizer_fit(TOKENIZER, ["river <unk>"])
        self.assertEqual((fit.unknown_share, fit.literal_unknown_share, fit.warnings), (0, 0.5, []))

    def test_a_round_trip_is_measured(self):
        fit = measure_tokenizer_fit(TOKENIZER, ["river\nрека cafe\u0301"])
        self.assertEqual((fit.lost_layout_share, round(fit.lost_share, 1)), (1, 0.6))
        fit = measure_tokenizer_fit(ByT5Tokenizer(), ["river\n\tрека  café"])
        self.assertEqual((fit.lost_layout_share, fit.lost_share), (0, 0))

    def test_lost_layout_warns_only_of_code(self):
        code, prose = "rivers:\n    rivers:\n\trivers", "rivers\n    rivers\n\nrivers"
        warnings = [len(measure_tokenizer_fit(TOKENIZER, [text]).warnings) for text in (code, prose)]
        self.assertEqual(warnings, [2, 0])
        self.assertEqual(measure_tokenizer_fit(ByT5Tokenizer(), [code]).warnings, [])

    def test_text_without_spaces_is_reported_by_the_character(self):
        self.assertIn("3.00 tokens per character", measure_tokenizer_fit(ByT5Tokenizer(), ["中文" * 20]).summary())

    def test_spelling_out_warns_except_for_byt5(self):
        self.assertIn("spells the text out", measure_tokenizer_fit(TOKENIZER, ["sss sss"]).warnings[0])
        self.assertEqual(measure_tokenizer_fit(ByT5Tokenizer(), ["sss sss"], model_vocab_size=384).warnings, [])

    @parameterized.expand([(7, "out of range"), (32128, "never used")])
    def test_model_vocabulary(self, size, message):
        (warning,) = measure_tokenizer_fit(TOKENIZER, ["river"], model_vocab_size=size).warnings
        self.assertIn(message, warning)


class TokenByteLengthsTest(CorpusTestCase):
    def test_unigram(self):
        self.assertEqual(token_byte_lengths(TOKENIZER).tolist(), [0, 0, 0, 1, 6, 6, 1, 0])

    def test_byt5(self):
        self.assertEqual(token_byte_lengths(ByT5Tokenizer()).tolist(), [0] * 3 + [1] * 256 + [0] * 125)

    def test_byte_fallback(self):
        backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("<0xC3>", -1.0), ("é", -1.0)], 0, byte_fallback=True))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
        self.assertEqual(token_byte_lengths(tokenizer).tolist(), [0, 1, 2])

    def test_byte_level_bpe(self):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.train_from_iterator(["naïve café 中文"])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
        self.assertEqual(token_byte_lengths(tokenizer)[tokenizer("café 中文").input_ids].sum(), 12)


@require_sentencepiece
class TrainTokenizerScriptTest(CorpusTestCase):
    def run_script(self, *flags):
        with CaptureStd(replay=False) as output:
            runpy.run_path(str(SCRIPT))["main"](
                [f"--cache_dir={self.cache}", f"--output_dir={self.folder}/out", *flags]
            )
        return output.out

    def test_trains_reports_and_protects_its_output(self):
        flags = ["--train_file", self.write("a.txt", make_documents(300)), "--vocab_size=70", "--extra_ids=10"]
        self.assertIn("tokens per word", self.run_script(*flags))
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "out")
        self.assertEqual(tokenizer.convert_tokens_to_ids("<extra_id_0>"), len(tokenizer) - 1)
        with self.assertRaises(SystemExit):
            self.run_script(*flags)
        self.assertIn("Saved", self.run_script(*flags, "--overwrite_output_dir", "--streaming"))

    def test_flags_for_packing_are_refused(self):
        with self.assertRaises(SystemExit):
            self.run_script("--max_train_samples=5")
