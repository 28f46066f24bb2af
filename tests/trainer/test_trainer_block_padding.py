import pickle

from parameterized import parameterized

from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    is_torch_available,
)
from transformers.testing_utils import TestCasePlus, require_peft, require_torch


if is_torch_available():
    import torch

    from tests.models.big_bird.big_bird_test_models import VOCAB_SIZE, pegasus_tokenizer, tiny_model, tiny_tokenizer
    from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


ROWS = [{"input_ids": [7] * 20}]


def tiny_bert():
    return BertForMaskedLM(BertConfig(vocab_size=VOCAB_SIZE, hidden_size=12, num_hidden_layers=1, intermediate_size=8))


@require_torch
class TrainerBlockPaddingTest(TestCasePlus):
    def trainer(self, model, collator, processing_class=None, **arguments):
        arguments = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True} | arguments
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), per_device_train_batch_size=1, **arguments)
        return Trainer(model, args, collator, ROWS, ROWS, processing_class)

    def width(self, trainer):
        loaders = (trainer.get_train_dataloader(), trainer.get_eval_dataloader(), trainer.get_test_dataloader(ROWS))
        (width,) = {next(iter(loader))["input_ids"].shape[1] for loader in loaders}
        return width

    def test_one_collator_serves_several_models(self):
        collator = DataCollatorForLanguageModeling(tiny_tokenizer())
        models = [tiny_model(), tiny_model(block_size=16), tiny_model(attention_type="original_full"), tiny_bert()]
        trainers = [self.trainer(model, collator) for model in models]
        self.assertEqual([self.width(trainer) for trainer in trainers], [24, 32, 20, 20])
        self.assertIs(trainers[0].data_collator, collator)
        self.assertEqual(collator(ROWS)["input_ids"].shape[1], 64)

    @parameterized.expand([(1, 20), (7, 21), ("block_sparse", 64)])
    def test_explicit_value_wins(self, multiple, expected):
        collator = DataCollatorForLanguageModeling(tiny_tokenizer(), pad_to_multiple_of=multiple)
        self.assertEqual(self.width(self.trainer(tiny_model(), collator)), expected)

    def test_default_collator_and_pegasus_tokenizer(self):
        model, tokenizer = tiny_model("bigbird_pegasus"), pegasus_tokenizer()
        self.assertEqual(self.width(self.trainer(model, None, processing_class=tokenizer)), 24)
        self.assertEqual(self.width(self.trainer(tiny_bert(), DataCollatorForSeq2Seq(tokenizer, model))), 20)

    def test_collator_called_by_a_function(self):
        collator = DataCollatorForLanguageModeling(tiny_tokenizer())
        self.assertEqual(self.width(self.trainer(tiny_model(), lambda rows: collator(rows))), 24)

    def test_collator_can_be_sent_to_a_worker(self):
        trainer = self.trainer(tiny_model(), DataCollatorForLanguageModeling(tiny_tokenizer()))
        sent = pickle.loads(pickle.dumps(trainer.get_train_dataloader().collate_fn))
        self.assertEqual(sent(ROWS)["input_ids"].shape[1], 24)

    def test_seeded_collator_keeps_one_random_state(self):
        collator = DataCollatorForLanguageModeling(tiny_tokenizer(), mlm_probability=0.5, seed=1)
        trainer = self.trainer(tiny_model(), collator)
        first, second = (next(iter(trainer.get_eval_dataloader()))["labels"] for _ in range(2))
        self.assertFalse(torch.equal(first, second))

    def test_other_models_get_their_collator_itself(self):
        collator = DataCollatorForLanguageModeling(pegasus_tokenizer())
        trainer = self.trainer(tiny_bert(), collator, remove_unused_columns=False)
        self.assertIs(trainer.get_eval_dataloader().collate_fn, collator)

    @require_peft
    def test_peft(self):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(tiny_model(), LoraConfig(target_modules=["query"]))
        self.assertEqual(self.width(self.trainer(model, DataCollatorForLanguageModeling(tiny_tokenizer()))), 24)
        self.assertEqual(DataCollatorForSeq2Seq(pegasus_tokenizer(), model)(ROWS)["input_ids"].shape[1], 24)
