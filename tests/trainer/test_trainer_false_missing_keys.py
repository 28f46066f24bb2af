import os

import torch
from safetensors.torch import load_file, save_file

from transformers import BertConfig, BertForMaskedLM, MarianConfig, MarianMTModel, Trainer, TrainingArguments
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch
from transformers.utils import SAFE_WEIGHTS_NAME, logging


@require_torch
class TrainerFalseMissingKeysTest(TestCasePlus):
    def said_on_loading(self, model=None, edit=dict):
        model = model or BertForMaskedLM(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
        trainer = Trainer(model, TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True))
        trainer.save_model()
        file = os.path.join(trainer.args.output_dir, SAFE_WEIGHTS_NAME)
        save_file({name: value.clone() for name, value in edit(load_file(file)).items()}, file)
        with CaptureLogger(logging.get_logger("transformers.trainer")) as log:
            try:
                trainer._load_from_checkpoint(trainer.args.output_dir)
            except ValueError as error:
                return str(error)
        return log.out

    def test_tied_tensors_are_not_reported(self):
        self.assertNotIn("decoder.weight", self.said_on_loading())

    def test_tensors_that_the_model_leaves_out_are_not_reported(self):
        config = MarianConfig(vocab_size=8, d_model=16, encoder_layers=1, decoder_layers=1, pad_token_id=0)
        self.assertNotIn("embed_positions", self.said_on_loading(MarianMTModel(config)))

    def test_buffer_of_an_earlier_release_is_not_reported(self):
        old = {"bert.embeddings.position_ids": torch.arange(512)[None]}
        self.assertNotIn("position_ids", self.said_on_loading(edit=lambda saved: saved | old))

    def test_tied_tensor_that_is_absent_under_all_its_names_is_reported(self):
        said = self.said_on_loading(edit=lambda saved: {name: saved[name] for name in saved if "word_" not in name})
        self.assertIn("word_embeddings.weight", said)
        self.assertNotIn("decoder.bias", said)
