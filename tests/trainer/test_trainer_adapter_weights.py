import torch
from parameterized import parameterized

from transformers import BertConfig, BertModel, Trainer, TrainingArguments, set_seed
from transformers.testing_utils import TestCasePlus, require_peft, require_torch


@require_torch
@require_peft
class TrainerAdapterWeightsTest(TestCasePlus):
    def adapted(self, seed, setup):
        from peft import LoraConfig, get_peft_model

        set_seed(0)
        model = BertModel(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
        set_seed(seed)
        if setup == "add_adapter":
            model.add_adapter(LoraConfig())
            return model
        model = get_peft_model(model, LoraConfig(), "mine")
        if setup == "default_is_inactive":
            model.add_adapter("default", LoraConfig())
        return model

    @parameterized.expand(["named", "default_is_inactive", "add_adapter"])
    def test_each_adapter_is_restored(self, setup):
        saved, resumed, best = (self.adapted(seed, setup) for seed in range(3))
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True)
        Trainer(saved, args).save_model()
        Trainer(resumed, args)._load_from_checkpoint(args.output_dir)
        trainer = Trainer(best, args)
        trainer.state.best_model_checkpoint = args.output_dir
        trainer._load_best_model()
        for model in (resumed, best):
            torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
