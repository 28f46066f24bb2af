"""Fine-tuning under a tokenizer that has a new language code, or that names no EOS."""

from tests.pretraining.pretrain_helper import PretrainCase, make_texts
from tests.pretraining.test_pretrain_languages import TWO, save_mbart
from tests.pretraining.test_pretrain_new_tokenizer import save_bart_with_word_pieces
from transformers import AutoTokenizer, finetune


ROWS = [{"input": text[:9], "target": "ab"} for text in make_texts(20)]


class FinetuneTokenizersTest(PretrainCase):
    def test_one_of_several_languages_has_to_be_named_and_may_be_new(self):
        save_mbart()
        self.call("base", **TWO)
        flags = {"model": "out", "train_dataset": ROWS, "learning_rate": 0.01, "max_steps": 1, "output_dir": "tuned"}
        self.assert_refused("--src_lang", finetune, **flags)
        tokenizer = finetune(**flags, src_lang="hu_HU", tgt_lang="de_DE").tokenizer
        firsts = AutoTokenizer.from_pretrained("tuned")("a").input_ids[0], tokenizer(text_target="a").input_ids[0]
        self.assertEqual(tokenizer.convert_ids_to_tokens(firsts), ["hu_HU", "de_DE"])

    def test_an_answer_ends_at_the_configs_eos(self):
        save_bart_with_word_pieces()
        tuned = finetune("base", ROWS, learning_rate=0.03, max_steps=30, output_dir="tuned")
        self.assertEqual(tuned.metrics["validation_score"], 100)
