"""What reaches the Hub, and what does not."""

import contextlib
import os
from pathlib import Path
from unittest.mock import patch

import datasets
from huggingface_hub import HfApi
from parameterized import parameterized

from tests.pretraining.hub_helper import MockHub
from tests.pretraining.pretrain_helper import FLAGS, PretrainCase, make_texts, snapshot, weights, write_corpus
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.pretraining.training.trainer import PretrainingTrainer
from transformers.testing_utils import CaptureLogger, require_torch
from transformers.utils import logging


SECRETS = {"hub_token": "hf_" + "towrite" * 5, "token": "hf_" + "toread" * 5}
PUSH = {"push_to_hub": True, "hub_always_push": True, **SECRETS}
MODEL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
RESULTS = {f"{name}_results.json" for name in ("all", "eval", "train")}
RESULTS |= {"README.md", "loss.png", "run_flags.json", "trainer_state.json"}
OWN_CODE = """
import transformers

def shout(text):
    return text.upper()

class Own(transformers.T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.final_layer_norm.register_forward_hook(lambda layer, inputs, output: -output)
"""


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

    def download(self):
        Path("downloaded").mkdir()
        for name, content in self.hub.files.items():
            Path("downloaded", name).write_bytes(content)
        return "downloaded"

    @parameterized.expand([(FLAGS,), ({"resume_from_checkpoint": "out"},)])
    def test_a_finished_run_is_uploaded_as_it_is(self, flags):
        self.train()
        Path("out/notes.txt").write_text("for my eyes", encoding="utf-8")
        Path("out/loss.png").unlink()
        before = snapshot("out")
        self.call(**flags, **PUSH, hub_model_id="me/model", hub_private_repo=True)
        self.assertEqual((self.steps, snapshot("out"), Path("out-2").exists()), ([], before, False))
        self.assertEqual([commit.keys() for commit in self.hub.commits], [MODEL | RESULTS - {"loss.png"}])
        self.assertEqual(self.hub.files["model.safetensors"], weights("out"))
        self.assertRegex(self.hub.received, rb'"private": ?true|"visibility": ?"private"')

    def test_only_a_command_that_asks_for_it_uploads_and_only_once(self):
        self.train(**PUSH, hub_strategy="end", kill_at=4)
        self.train()
        self.assertEqual((self.steps, self.hub.commits), ([3, 4, 5, 6], []))
        self.train(**PUSH, dry_run=True)
        self.assertEqual(self.hub.commits, [])
        for _ in range(2):
            self.train(**PUSH, hub_strategy="end", output_dir="other")
        self.assertEqual(len(self.hub.commits), 1)

    @parameterized.expand(
        [(401, {}), (403, {}), (401, {"dry_run": True}), (401, {"max_steps": None, "max_minutes": 1})]
    )
    def test_a_missing_login_shows_before_any_work(self, status, flags):
        self.hub.login_status = status
        self.assert_refused("hf auth login", self.train, **PUSH, **flags)
        self.assertEqual([name for name in ("out", ".cache/text_corpus") if Path(name).exists()], [])

    @parameterized.expand([(True,), (False,)])
    def test_an_upload_of_ones_own_class_gives_its_logits_and_names_its_transform(self, was_saved_with_code):
        self.write_module("run_own", OWN_CODE)
        with contextlib.nullcontext() if was_saved_with_code else patch(f"{PretrainingTrainer.__module__}.carry_code"):
            run = self.train(model_class="run_own:Own", transform="run_own:shout")
        self.call(resume_from_checkpoint="out", **PUSH)
        loaded = AutoModelForSeq2SeqLM.from_pretrained(self.download(), trust_remote_code=True)
        ids = AutoTokenizer.from_pretrained("downloaded", trust_remote_code=True)("ABC", return_tensors="pt").input_ids
        self.assertTrue(loaded(ids, labels=ids).logits.equal(run.model(ids, labels=ids).logits))
        self.assertIn("run_own:shout", self.hub.files["README.md"].decode().partition("## Training")[0])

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
