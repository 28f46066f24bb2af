from parameterized import parameterized

from transformers import AutoConfig, AutoModelForSeq2SeqLM, Trainer, TrainingArguments, default_data_collator
from transformers.testing_utils import TestCasePlus, require_accelerate, require_torch


@require_torch
@require_accelerate
class LabelSmoothingDecoderInputsTest(TestCasePlus):
    @parameterized.expand(["prophetnet", "t5", "bart", "m2m_100"])
    def test_loss_is_the_smoothed_cross_entropy_of_teacher_forcing(self, model_type):
        from torch.nn.functional import cross_entropy

        config = AutoConfig.for_model(model_type, vocab_size=9, pad_token_id=0, decoder_start_token_id=2)
        for key, value in config.to_dict().items():
            if key.endswith("layers") or key in ("d_model", "hidden_size", "d_ff") or key.endswith("ffn_dim"):
                setattr(config, key, 1 if key.endswith("layers") else 16)
            elif "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        model = AutoModelForSeq2SeqLM.from_config(config)
        rows = [{"input_ids": [3, 4, 2], "labels": [7, 8, 2]}, {"input_ids": [5, 6, 2], "labels": [8, 2, -100]}]
        batch = default_data_collator(rows)
        logits = model(**batch).logits
        expected = cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=0.1).item()

        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1, "use_cpu": True}
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), label_smoothing_factor=0.1, **options)
        trainer = Trainer(model, args, train_dataset=rows)
        self.assertAlmostEqual(trainer.evaluate(rows)["eval_loss"], expected, places=5)
        self.assertAlmostEqual(trainer.train().training_loss, expected, places=5)
