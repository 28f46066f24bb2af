import torch
from parameterized import parameterized

from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_torch


@require_torch
class TrainerConvertedWeightsTest(TestCasePlus):
    # GPT-NeoX's head is saved under another name, and Mixtral's fused experts are saved one by one.
    @parameterized.expand([("gpt_neox", True), ("mixtral", True), ("mixtral", False)])
    def test_every_tensor_is_restored(self, model_type, save_original_format):
        config = AutoConfig.for_model(model_type, vocab_size=8, hidden_size=128, num_hidden_layers=1)
        config.intermediate_size = 8
        saved, resumed, best = (AutoModelForCausalLM.from_config(config) for _ in range(3))
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True)
        saved.save_pretrained(args.output_dir, save_original_format=save_original_format)

        Trainer(resumed, args)._load_from_checkpoint(args.output_dir)
        torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)

        trainer = Trainer(best, args)
        trainer.state.best_model_checkpoint = args.output_dir
        trainer._load_best_model()
        torch.testing.assert_close(best.state_dict(), saved.state_dict(), rtol=0, atol=0)
