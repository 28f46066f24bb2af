from unittest.mock import PropertyMock, patch

from parameterized import parameterized

from transformers import is_torch_available, logging
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_gpu


if is_torch_available():
    import torch

    from tests.trainer.device_test_trainer import Regression, logged_by, tiny_trainer
    from transformers import TrainingArguments
    from transformers.trainer_device import log_training_device


@require_torch
class DeviceLineTest(TestCasePlus):
    def lines(self, verbosity=logging.WARNING, **arguments):
        def train():
            tiny_trainer(self.get_auto_remove_tmp_dir(), **{"use_cpu": True} | arguments).train()

        return logged_by("transformers.trainer_device", train, verbosity)

    def line_with(self, model=None, **properties):
        trainer = tiny_trainer(self.get_auto_remove_tmp_dir(), use_cpu=True)
        mocks = {name: PropertyMock(return_value=value) for name, value in properties.items()}
        with patch.multiple(TrainingArguments, **mocks):
            arguments = (trainer.args, trainer.accelerator, model or trainer.model)
            return "".join(text for _, text in logged_by("transformers", lambda: log_training_device(*arguments)))

    @parameterized.expand([(logging.WARNING,), (logging.INFO,)])
    def test_one_line_that_is_no_warning(self, verbosity):
        ((level, line),) = self.lines(verbosity, max_steps=3)
        self.assertEqual(level, "INFO")
        self.assertRegex(line, r"^Training on cpu \(\d+ threads?\) in fp32, with 1 process\.$")

    def test_quiet_on_request(self):
        self.assertEqual(self.lines(log_level="error"), [])

    def test_precision_is_the_one_in_effect(self):
        self.assertIn("in bf16 mixed precision,", self.lines(bf16=True)[0][1])
        self.assertIn("in bf16,", self.lines(model=Regression().bfloat16())[0][1])
        self.assertIn("in fp32,", self.lines(fp16=True)[0][1])

    def test_several_processes_log_once(self):
        self.assertIn("with 16 processes.", self.line_with(world_size=16))
        self.assertEqual(self.line_with(world_size=16, local_process_index=3), "")

    def test_data_parallel(self):
        with patch("torch.cuda.get_device_name", return_value="Some GPU"):
            line = self.line_with(device=torch.device("cuda:0"), n_gpu=4)
        self.assertIn("on cuda:0 (Some GPU) and 3 more GPUs with DataParallel in", line)

    def test_device_without_a_name(self):
        self.assertIn("on mps in", self.line_with(device=torch.device("mps")))

    def test_model_with_a_device_map_is_named_where_it_is(self):
        model = Regression()
        model.hf_device_map = {"": "cpu"}
        self.assertIn("on cpu (", self.line_with(model, device=torch.device("cuda:0")))

    @require_torch_gpu
    def test_on_a_gpu(self):
        ((_, line),) = self.lines(use_cpu=False, fp16=True)
        self.assertIn(f"Training on cuda:0 ({torch.cuda.get_device_name(0)})", line)
        self.assertIn("in fp16 mixed precision, with 1 process.", line)
