"""What reaches the Hub, and what does not."""

import os
from pathlib import Path
from unittest.mock import patch

import datasets
from huggingface_hub import HfApi
from parameterized import parameterized

from tests.pretraining.hub_helper import MockHub
from tests.pretraining.pretrain_helper import PretrainCase, make_texts, snapshot, weights, write_corpus
from transformers.testing_utils import CaptureLogger, require_torch
from transformers.utils import logging


SECRETS = {"hub_token": "hf_" + "towrite" * 5, "token": "hf_" + "toread" * 5}
PUSH = {"push_to_hub": True, "hub_always_push": True, **SECRETS}
MODEL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
RESULTS = {f"{name}_results.json" for name in ("all", "eval", "train")}
RESULTS |= {"README.md", "loss.png", "run_flags.json", "trainer_state.json"}


@require_torch
class HubTest(PretrainCase):
    def setUp(self):
        super().setUp()
        self.hub = self.enterContext(MockHub())
        self.enterContext(patch.dict(os.environ, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"))
        self.enterContext(patch.multiple("huggingface_hub.constants", HF_HUB_OFFLINE=False, ENDPOINT=self.hub.url))
        self.enterContext(patch("huggingface_hub.constants.HF_HUB_DISABLE_XET", True))
        api = HfApi(endpoint=self.hub.url)
        for module in ("transformers.trainer", "transformers.pretraining.folder.uploads"):
            self.enterContext(patch(f"{module}.hf_api", lambda: api))

    @parameterized.expand(["every_save", "end", "checkpoint", "all_checkpoints"])
    def test_no_secret_and_none_of_the_users_files_is_sent(self, strategy):
        write_corpus("out/corpus.txt")
        for name in (".env", "runs/old/events", "notes/model.txt"):
            Path("out", name).parent.mkdir(parents=True, exist_ok=True)
            Path("out", name).write_text("for my eyes", encoding="utf-8")
        flags = {"train_file": "out/corpus.txt", "cache_dir": "out/cache", "hub_strategy": strategy, **PUSH}
        with CaptureLogger(logging.get_logger()) as logged:
            self.train(**flags, log_level="debug", kill_at=4)
            Path("out/README.md").write_text("for my eyes", encoding="utf-8")
            self.train(**flags, log_level="debug")

        for private in (*SECRETS.values(), "for my eyes", make_texts()[7]):
            self.assertNotIn(private.encode(), self.hub.received)
        written = b"".join(content for content, _ in snapshot(".").values())
        written += (logged.out + self.printed.getvalue()).encode()
        self.assertEqual([secret for secret in SECRETS.values() if secret.encode() in written], [])
        self.assertEqual(self.hub.commits[-1].keys(), MODEL | RESULTS)
        self.assertEqual(self.hub.files["README.md"], Path("out/run_README.md").read_bytes())
        self.assertEqual(self.hub.files["model.safetensors"], weights("out"))
        models = [commit for commit in self.hub.commits[:-1] if "config.json" in commit]
        self.assertEqual([commit.keys() for commit in models], [MODEL] * (0 if strategy == "end" else 3))

    def test_the_code_of_ones_own_class_goes_with_each_model(self):
        self.write_module("run_own", "import transformers\nclass Own(transformers.T5ForConditionalGeneration): pass")
        self.train(**PUSH, model_class="run_own:Own", max_steps=2)
        models = [commit.keys() - RESULTS for commit in self.hub.commits if "config.json" in commit]
        self.assertEqual(models, [MODEL | {"carried.py", "carried_run_own.py"}] * 2)

    def test_a_checkpoints_push_leaves_the_folder_alone(self):
        self.train()
        before = weights("out")
        self.train(**PUSH, seed=1, overwrite_output_dir=True, kill_at=4)
        self.assertEqual(weights("out"), before)

    def test_an_uploaded_checkpoint_of_a_stream_has_no_text_and_resumes_exactly(self):
        def stream():
            rows = datasets.Dataset.from_dict({"text": make_texts()}).to_iterable_dataset()
            return {"train_file": None, "train_dataset": rows.shuffle(seed=0, buffer_size=50)}

        self.train(**stream(), **PUSH, hub_strategy="all_checkpoints")
        self.assertEqual([text for text in make_texts() if text.encode() in self.hub.received], [])
        self.assertEqual([name for name in self.hub.files if "data_state" in name], [])
        for name, content in self.hub.files.items():
            Path("downloaded", name).parent.mkdir(parents=True, exist_ok=True)
            Path("downloaded", name).write_bytes(content)
        self.train(**stream(), resume_from_checkpoint="downloaded/checkpoint-4", output_dir="next", push_to_hub=False)
        self.assertEqual((self.steps, weights("next")), ([5, 6], weights("out")))

    def test_a_new_revision_of_a_dataset_is_another_run(self):
        loaded = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": make_texts()}))
        flags = {"train_file": None, "dataset_name": "me/text"}
        with patch("datasets.load_dataset", return_value=loaded):
            self.train(**flags)
            self.train(**flags)
            self.assertEqual(self.steps, [])
            self.hub.revision = "b" * 40
            self.assertEqual(Path(self.train(**flags).output_dir).name, "out-2")
