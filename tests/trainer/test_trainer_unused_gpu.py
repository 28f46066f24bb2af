import os
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import skipIf
from unittest.mock import patch

from parameterized import parameterized

from transformers import is_torch_available, logging
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_gpu


if is_torch_available():
    import torch

    from tests.trainer.device_test_trainer import logged_by, tiny_trainer
    from transformers import trainer_unused_gpu


TWO_GPUS = "echo 'Some GPU, 535.54.03'; echo 'Some GPU, 535.54.03'"


@require_torch
@skipIf(os.name == "nt", "The stand-in for nvidia-smi is a shell script.")
class PretendedGpuTestCase(TestCasePlus):
    def machine(self, nvidia_smi=TWO_GPUS, cuda="12.6", visible=None, pci=(), error="Some CUDA error"):
        """Pretends, for the rest of the test, to be on a machine where CUDA is not available."""
        root = Path(self.get_auto_remove_tmp_dir())
        if nvidia_smi is not None:
            (root / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n", encoding="utf-8")
            (root / "nvidia-smi").chmod(0o755)
        for index, (vendor, kind) in enumerate(pci):
            (root / str(index)).mkdir()
            (root / str(index) / "vendor").write_text(f"{vendor}\n", encoding="utf-8")
            (root / str(index) / "class").write_text(f"{kind}\n", encoding="utf-8")

        stack = ExitStack()
        self.addCleanup(stack.close)
        for each in [
            patch.dict(os.environ, PATH=str(root), CUDA_VISIBLE_DEVICES=visible or ""),
            patch.object(trainer_unused_gpu, "PCI_DEVICES", root),
            patch.multiple(torch.version, cuda=cuda, hip=None),
            patch("torch.cuda.is_available", return_value=False),
            patch("torch.cuda.device_count", return_value=0),
            patch("torch.cuda.init", side_effect=RuntimeError(error)),
        ]:
            stack.enter_context(each)
        if visible is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]
        logging.warning_once.cache_clear()


class UnusedGpuTest(PretendedGpuTestCase):
    def warnings(self, device="cpu", use_cpu=False, local_process_index=0):
        args = SimpleNamespace(device=torch.device(device), use_cpu=use_cpu, local_process_index=local_process_index)
        return "\n".join(
            text for _, text in logged_by("transformers", lambda: trainer_unused_gpu.warn_about_unused_gpus(args))
        )

    def test_training_warns_once(self):
        self.machine(cuda=None)
        trainer = tiny_trainer(self.get_auto_remove_tmp_dir())
        ((level, text),) = logged_by("transformers.trainer_unused_gpu", lambda: [trainer.train(), trainer.train()])
        self.assertEqual(level, "WARNING")
        self.assertIn("CPU-only build", text)

    @parameterized.expand(
        [
            ({"cuda": "13.0"}, r"driver \(535\.54\.03\) is too old.*CUDA 13\.0\. Update the driver to 580"),
            ({"error": "The NVIDIA driver on your system is too old (found version 12020)."}, "too old.*Update"),
            ({"visible": ""}, "CUDA_VISIBLE_DEVICES='' hides every GPU. Unset it"),
            ({"visible": "-1"}, "'-1' hides every GPU"),
            ({"visible": "2,0"}, "'2,0' hides every GPU"),
            ({"visible": "", "cuda": None}, "(?s)hides every GPU.*CPU-only build"),
            ({"visible": "GPU-12ab"}, r"does not start \(Some CUDA error\).*'GPU-12ab' names a GPU"),
            ({"nvidia_smi": None, "pci": [("0x10de", "0x030200")]}, "(?s)a GPU.*driver is installed"),
            ({"nvidia_smi": "echo failed; exit 9", "pci": [("0x10de", "0x030000")], "cuda": None}, "CPU-only build"),
        ]
    )
    def test_cause_and_fix(self, machine, expected):
        self.machine(**machine)
        self.assertRegex(self.warnings(), expected)

    def test_chosen_gpu_is_not_called_hidden(self):
        self.machine(visible="1", cuda=None)
        self.assertRegex(self.warnings(), "on the CPU.\n- torch .* is a CPU-only build")

    def test_gpu_that_only_torch_counts(self):
        self.machine(nvidia_smi=None)
        with patch("torch.cuda.device_count", return_value=2):
            self.assertIn("2 GPUs", self.warnings())

    @parameterized.expand(
        [
            ((6, 1), ["sm_75", "sm_90", "compute_90"], True),
            ((12, 0), ["sm_75", "sm_90"], True),
            ((8, 0), ["sm_86"], True),
            ((12, 0), ["sm_90", "compute_90"], False),
            ((8, 9), ["sm_80", "sm_86"], False),
            ((9, 0), ["sm_90a"], False),
            ((10, 0), ["sm_100"], False),
        ]
    )
    def test_architecture(self, capability, built_for, warns):
        self.machine()
        gpu = {"get_device_capability": lambda index: capability, "get_device_name": lambda index: "Some GPU"}
        with patch.multiple(torch.cuda, get_arch_list=lambda: built_for, device_count=lambda: 1, **gpu):
            expected = r"architecture of GPU 0 \(Some GPU, sm_\d+\).*Install a build" if warns else "^$"
            self.assertRegex(self.warnings("cuda"), expected)

    @parameterized.expand([({"use_cpu": True},), ({"local_process_index": 1},), ({"device": "mps"},)])
    def test_silent_when_nothing_is_wrong_here(self, arguments):
        self.machine(cuda=None)
        self.assertEqual(self.warnings(**arguments), "")

    def test_silent_when_accelerate_was_told_to_use_the_cpu(self):
        self.machine(cuda=None)
        os.environ["ACCELERATE_USE_CPU"] = "true"
        self.assertEqual(self.warnings(), "")

    @parameterized.expand([(None,), ("echo 'No devices were found'; exit 6",), ("printf '\\377\\000'",)])
    def test_silent_without_a_gpu(self, nvidia_smi):
        # The devices are NVIDIA's sound chip and another maker's graphics.
        self.machine(nvidia_smi, cuda=None, visible="", pci=[("0x10de", "0x040300"), ("0x8086", "0x030000")])
        self.assertEqual(self.warnings(), "")

    def test_failure_of_the_check_is_harmless(self):
        self.machine(nvidia_smi=None)
        with patch("torch.cuda.device_count", side_effect=OSError), patch("threading.excepthook") as excepthook:
            self.assertEqual(self.warnings(), "")
        excepthook.assert_not_called()

    def test_run_does_not_wait_for_a_hung_driver(self):
        self.machine()
        hung, release = threading.Event(), threading.Event()
        self.addCleanup(release.set)

        def hang():
            hung.set()
            release.wait()

        with patch.multiple(trainer_unused_gpu, PROBE_SECONDS=0.1, _explain_cpu=hang):
            self.assertEqual(self.warnings(), "")
        self.assertTrue(hung.wait(30))


@require_torch_gpu
class RealGpuTest(TestCasePlus):
    def test_usable_gpu_causes_no_warning(self):
        trainer = tiny_trainer(self.get_auto_remove_tmp_dir())
        self.assertEqual(logged_by("transformers.trainer_unused_gpu", trainer.train, logging.DEBUG), [])
