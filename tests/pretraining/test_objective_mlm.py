"""The rows of masked and of causal language modelling, and the tokenizers that are trained for them."""

import numpy as np
from parameterized import parameterized

from transformers import BertTokenizer, ByT5Tokenizer, train_t5_tokenizer
from transformers.data.byte_level_tokenizer_training import train_byte_level_tokenizer
from transformers.data.corpus.tokenizing import DocumentEncoder
from transformers.pretraining.families import FAMILIES
from transformers.pretraining.objectives.catalog import with_needed_tokens
from transformers.pretraining.objectives.causal_lm import CausalLM
from transformers.pretraining.objectives.mlm import MaskedLM
from transformers.testing_utils import TestCasePlus


TEXT = "Árvíztűrő tükörfúrógép lies under the unbelievably old tree"
TEXTS = [TEXT, "The tree lies, and the old men believe it.", "Under the mat lies the cat."]


def trained(family, **options):
    return train_byte_level_tokenizer(TEXTS, 275, FAMILIES[family].tokens, **options)


def word_piece():
    letters = sorted(set(TEXT) - {" "})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    return BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=False)


def corrupt(objective, row, count=1):
    batch = objective.corrupt(np.tile(row, (count, 1)), np.random.default_rng(0))
    return batch["input_ids"], batch["labels"]


class MaskedTest(TestCasePlus):
    def test_15_percent_are_chosen_evenly_and_follow_the_80_10_10_rule(self):
        tokenizer = trained("bert")
        row = DocumentEncoder(tokenizer)(TEXTS)
        inputs, labels = corrupt(MaskedLM(tokenizer), row, 3000)
        whole = np.array([tokenizer.cls_token_id, *row, tokenizer.sep_token_id])
        chosen, is_special = labels != -100, np.isin(whole, tokenizer.all_special_ids)
        self.assertTrue((np.where(chosen, labels, inputs) == whole).all())
        self.assertEqual((is_special.sum(), chosen[:, is_special].sum()), (2 + len(TEXTS), 0))
        np.testing.assert_allclose(chosen[:, ~is_special].mean(0), 0.15, atol=0.025)
        self.assertAlmostEqual(chosen[:, ~is_special].mean(), 0.15, delta=0.0005)
        masked, kept = (inputs[chosen] == each for each in (tokenizer.mask_token_id, labels[chosen]))
        np.testing.assert_allclose([masked.mean(), kept.mean()], [0.8, 0.1], atol=0.008)
        self.assertFalse(np.isin(inputs[chosen][~masked], tokenizer.all_special_ids).any())

    @parameterized.expand(
        [(lambda: trained("roberta"),), (word_piece,), (lambda: train_t5_tokenizer(TEXTS, 140),), (ByT5Tokenizer,)]
    )
    def test_a_word_is_chosen_whole_or_not_at_all(self, make):
        tokenizer = with_needed_tokens({"objective": "mlm"}, make())
        objective = MaskedLM(tokenizer, 0.01, whole_word_mask=True)
        _, labels = corrupt(objective, tokenizer.encode(TEXT, add_special_tokens=False), 200)
        hidden = {tokenizer.decode(row[row >= 0]).strip() for row in labels}
        self.assertEqual(hidden - {""}, set(TEXT.split()))

    def test_each_chinese_character_is_a_word(self):
        tokenizer = train_byte_level_tokenizer(["天 地 人"], 270, FAMILIES["bert"].tokens, lossless=True)
        _, labels = corrupt(
            MaskedLM(tokenizer, 0.01, True), tokenizer.encode("天天天天", add_special_tokens=False), 20
        )
        self.assertEqual({tokenizer.decode(row[row >= 0]) for row in labels}, {"天"})

    def test_a_document_ends_in_sep_where_the_tokenizer_has_eos_too(self):
        tokenizer = word_piece()
        tokenizer.add_special_tokens({"eos_token": "</s>"})
        inputs, _ = corrupt(MaskedLM(tokenizer), DocumentEncoder(tokenizer)(["the", "old"]))
        self.assertEqual(np.flatnonzero(inputs[0] == tokenizer.sep_token_id).tolist(), [4, 8, 9])


class CausalTest(TestCasePlus):
    @parameterized.expand([("gpt2", []), ("llama", ["<s>"])])
    def test_a_row_starts_as_a_prompt_will(self, family, start):
        objective = CausalLM(tokenizer := trained(family))
        row = DocumentEncoder(tokenizer)(TEXTS)[: objective.lengths(16)[0]]
        (inputs,), (labels,) = corrupt(objective, row)
        self.assertEqual(inputs.tolist(), tokenizer.encode(TEXT)[:16])
        self.assertEqual(inputs.tolist(), [*tokenizer.convert_tokens_to_ids(start), *row])
        self.assertEqual(labels.tolist(), [-100, *inputs[1:]])


class TrainedTokenizerTest(TestCasePlus):
    @parameterized.expand(["bert", "roberta", "gpt2", "llama"])
    def test_it_gives_back_accents_case_and_unseen_characters(self, family):
        tokenizer, text = trained(family), "ÁRVÍZ, árvíz: ðə ˈkæt 天\n\tx"
        self.assertEqual(tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True), text)
        exact = trained(family, lossless=True)
        self.assertEqual(exact.decode(exact.encode(f"  {text}"), skip_special_tokens=True), f"  {text}")

    def test_berts_takes_pairs_and_words_as_berts_own_does(self):
        tokenizer = trained("bert")
        self.assertEqual(tokenizer(["the", "tree", "."], is_split_into_words=True), tokenizer("the tree."))
        pair, first = tokenizer("the", "tree"), len(tokenizer.encode("the"))
        self.assertEqual(pair.token_type_ids, [0] * first + [1] * (len(pair.input_ids) - first))
        self.assertEqual(tokenizer("the [MASK]."), tokenizer(["the", "[MASK]", "."], is_split_into_words=True))
