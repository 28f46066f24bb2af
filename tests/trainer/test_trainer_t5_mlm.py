import math

import numpy as np

from transformers import ByT5Tokenizer, DataCollatorForT5MLM, TrainingArguments, is_torch_available, logging, set_seed
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import Adafactor, T5Config, T5ForConditionalGeneration, T5MLMTrainer
    from transformers.pretraining.training.evaluation import FixedNoiseDataset

ROWS = [{"input_ids": list(range(10 + index, 30 + 3 * index))} for index in range(9)]
METRICS = ["eval_loss", "eval_accuracy", "eval_context_gain", "eval_bits_per_byte"]


@require_torch
class T5MLMTrainerTest(TestCasePlus):
    def make_trainer(self, **arguments):
        set_seed(0)
        config = T5Config(vocab_size=384, d_model=16, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0)
        return T5MLMTrainer(
            T5ForConditionalGeneration(config),
            TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True, save_strategy="no", **arguments),
            data_collator=DataCollatorForT5MLM(ByT5Tokenizer()),
            train_dataset=ROWS,
            eval_dataset=ROWS,
            token_bytes=np.array([0] * 3 + [2] * 256 + [0] * 125),
        )

    def test_metrics_equal_those_of_one_row_at_a_time(self):
        trainer = self.make_trainer(per_device_eval_batch_size=4)
        metrics, rows = trainer.evaluate(), FixedNoiseDataset(ROWS, trainer.objective)
        nats, other_nats, correct, labels = [], [], [], []
        for index in range(len(rows)):
            wanted = rows[index]["labels"]
            for losses, source in [(other_nats, (index + 4) % 9), (nats, index)]:
                logits = trainer.model(rows[source]["input_ids"][None], labels=wanted[None]).logits[0]
                losses += torch.nn.functional.cross_entropy(logits, wanted, reduction="none").tolist()
            correct += (logits.argmax(-1) == wanted).tolist()
            labels += wanted.tolist()
        text_nats = [loss for loss, label in zip(nats, labels) if 3 <= label < 100]
        gain, bits = np.mean(other_nats) - np.mean(nats), np.mean(text_nats) / 2 / math.log(2)
        expected = [np.mean(nats), np.mean(correct), gain, bits]
        np.testing.assert_allclose([metrics[name] for name in METRICS], expected, atol=1e-5)

    def test_a_blank_is_right_only_with_all_its_tokens_and_its_end(self):
        labels = torch.tensor([[258, 9, 9, 257, 9, 256, 9, 1]] * 3 + [[258, 9, 1, *[-100] * 5]])
        is_right = labels >= 0
        is_right[0, 0] = is_right[1, 1] = is_right[1, 2] = is_right[2, 3] = is_right[2, 7] = False
        counts = self.make_trainer().objective.count_blanks(labels, is_right)
        self.assertEqual([each.tolist() for each in counts], [[3, 2, 1, 1], [3, 3, 3, 1]])

    def test_masks_do_not_depend_on_the_call_seed_or_batch_size(self):
        trainer = self.make_trainer()
        runs = [trainer.evaluate(), trainer.evaluate()]
        runs.append(self.make_trainer(per_device_eval_batch_size=2, seed=7, eval_do_concat_batches=False).evaluate())
        first, *others = ([metrics[name] for name in METRICS] for metrics in runs)
        np.testing.assert_allclose(others, [first, first], atol=1e-5)

    def test_no_logits_are_kept(self):
        self.assertEqual(self.make_trainer().predict(ROWS).predictions.shape, (len(ROWS), 7))

    def test_evaluating_does_not_change_the_training(self):
        weights = []
        for strategy in ("no", "steps"):
            trainer = self.make_trainer(max_steps=3, eval_strategy=strategy, eval_steps=1)
            self.assertGreater(trainer.train().metrics["train_tokens_per_second"], 0)
            weights.append(trainer.model.state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    def test_a_model_that_ignores_its_input_is_told_so(self):
        trainer = self.make_trainer()
        torch.nn.init.zeros_(trainer.model.decoder.block[0].layer[1].EncDecAttention.o.weight)
        with CaptureLogger(logging.get_logger("transformers.pretraining")) as log:
            self.assertEqual(trainer.evaluate()["eval_context_gain"], 0)
        self.assertIn("ignores its input", log.out)

    def test_advice_fits_the_optimizer(self):
        advice = {}
        for scaled in (True, False):
            trainer = self.make_trainer(optim="adafactor")
            torch.nn.init.zeros_(trainer.model.decoder.block[0].layer[1].EncDecAttention.o.weight)
            trainer.optimizer = Adafactor(trainer.model.parameters(), scale_parameter=scaled)
            with CaptureLogger(logging.get_logger("transformers.pretraining")) as log:
                trainer.evaluate()
            advice[scaled] = "--optim" in log.out
        self.assertEqual(advice, {True: False, False: True})

    def test_a_models_own_loss_is_the_one_reported(self):
        class Own(T5ForConditionalGeneration):
            def forward(self, input_ids, attention_mask, labels):
                output = super().forward(input_ids, attention_mask, labels=labels)
                return {"loss": output.loss + 2, "logits": output.logits}

        trainer = self.make_trainer(per_device_eval_batch_size=4)
        plain = trainer.evaluate()
        trainer.model.__class__ = Own
        own = trainer.evaluate()
        self.assertAlmostEqual(own["eval_loss"], plain["eval_loss"] + 2, places=5)
        self.assertAlmostEqual(own["eval_cross_entropy"], plain["eval_loss"], places=5)

    def test_what_cannot_be_honoured_is_refused(self):
        self.assertRaisesRegex(ValueError, "prediction_loss_only", self.make_trainer, prediction_loss_only=True)
        self.assertRaisesRegex(ValueError, "not a stream", self.make_trainer().evaluate, iter(ROWS))
