import torch
from parameterized import parameterized
from safetensors.torch import load_file

from transformers import BertConfig, BertModel, Trainer, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_peft, require_torch


@require_torch
@require_peft
class TrainerCompiledAdaptersTest(TestCasePlus):
    @parameterized.expand([("peft_model", None), ("peft_model", ["pooler"]), ("add_adapter", None)])
    def test_they_are_saved_as_if_not_compiled(self, how, modules_to_save):
        from peft import LoraConfig, get_peft_model

        model = BertModel(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
        if how == "add_adapter":
            model.add_adapter(LoraConfig(modules_to_save=modules_to_save))
        else:
            model = get_peft_model(model, LoraConfig(modules_to_save=modules_to_save))

        saved = []
        for each in (model, torch.compile(model, backend="eager")):
            folder = self.get_auto_remove_tmp_dir()
            Trainer(each, TrainingArguments(folder, use_cpu=True)).save_model()
            saved.append(load_file(f"{folder}/adapter_model.safetensors"))
        self.assertTrue(saved[0])
        torch.testing.assert_close(*saved, rtol=0, atol=0)
