"""Stock loads a model whose tokenizer was changed or was the user's own file, and gives the same ids."""

import json

import pytest
import sentencepiece

from tests.pretraining.families_helper import FAMILIES, auto_class_of
from tests.pretraining.pretrain_helper import SHORT
from tests.pretraining.test_pretrain_languages import save_mbart
from tests.pretraining.test_pretrain_new_tokenizer import FOREIGN, STILL, NewTokenizerCase, lower_casing_file
from transformers import BigBirdTokenizer, T5Config, T5Tokenizer


TEXT = f"{FOREIGN[0]}\tAbc 中"
STOCK_IDS = """
import json, sys, transformers
for folder, auto_class in zip(sys.argv[2::2], sys.argv[3::2]):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, loading = getattr(transformers, auto_class).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()) and len(model.get_input_embeddings().weight) >= len(tokenizer), loading
    print(json.dumps(tokenizer(sys.argv[1]).input_ids))
"""


class NewTokenizersInStockTest(NewTokenizerCase):
    @pytest.fixture(autouse=True)
    def _stock(self, run_stock):
        self.run_stock = run_stock

    def test_the_ids_are_the_runs(self):
        save_mbart()
        lower_casing_file("<pad>", "</s>", "<unk>")
        T5Config().save_pretrained("own")
        runs = [
            ("mbart", self.call("base", **SHORT, train_file="corpus.txt", src_lang="hu_HU")),
            ("t5", self.train(tokenizer_name="own", output_dir="folder")),
            ("t5", self.train(tokenizer_name="own/tokenizer.json", output_dir="file")),
        ]
        for family, flag in (("v1_1", "extend"), ("bert", "extend"), ("bart", "extend"), ("t5", "replace")):
            self.base(family, f"base-{family}")
            flags = STILL | {"output_dir": family, f"{flag}_tokenizer": 160}
            runs.append((family, self.call(f"base-{family}", **flags)))
        for family, cls, has_bytes in (("mt5", T5Tokenizer, True), ("big_bird", BigBirdTokenizer, False)):
            options = {"vocab_size": 60 + 256 * has_bytes, "byte_fallback": has_bytes, "minloglevel": 2}
            ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": 3}
            sentencepiece.SentencePieceTrainer.train(input="corpus.txt", model_prefix="my", **options, **ids)
            flags = STILL | FAMILIES[family] | {"output_dir": family, "extend_tokenizer": 60}
            runs.append((family, self.call(tokenizer=cls("my.model"), **flags)))
        arguments = [each for family, run in runs for each in (run.output_dir, auto_class_of(family))]
        printed = self.run_stock(STOCK_IDS, TEXT, *arguments).splitlines()
        self.assertEqual(list(map(json.loads, printed)), [run.tokenizer(TEXT).input_ids for _, run in runs])
