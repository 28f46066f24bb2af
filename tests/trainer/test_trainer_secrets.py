import base64
import copy
import dataclasses
import json
import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import HfApi

from transformers import Seq2SeqTrainingArguments, TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import BertConfig, BertForMaskedLM, Trainer


MADE_UP_TOKEN = "hf_madeup"


@dataclasses.dataclass
class ArgumentsWithSecrets(TrainingArguments):
    token: str = MADE_UP_TOKEN
    tracker_token: str = MADE_UP_TOKEN
    model_options: dict = dataclasses.field(default_factory=lambda: {"token": MADE_UP_TOKEN, "revision": "main"})
    eos_token: str = "</s>"


class LoopbackHub(BaseHTTPRequestHandler):
    """Accepts every upload, and keeps the files in its server's `files` and the credentials in its `logins`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://127.0.0.1:{self.server.server_port}/user/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"}
        if "/preupload/" in self.path:
            answer["files"] = [
                each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]
            ]
        elif "/commit/" in self.path:
            self.server.logins.add(self.headers["Authorization"])
            files = (entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file")
            self.server.files += [(file["path"], base64.b64decode(file["content"])) for file in files]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@require_torch
class SecretsTest(TestCasePlus):
    def arguments(self, **more):
        return ArgumentsWithSecrets(self.get_auto_remove_tmp_dir(), hub_token=MADE_UP_TOKEN, use_cpu=True, **more)

    def test_no_file_that_is_written_or_uploaded_has_a_token(self):
        hub = HTTPServer(("127.0.0.1", 0), LoopbackHub)
        hub.files, hub.logins = [], set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        self.addCleanup(hub.server_close)
        self.addCleanup(hub.shutdown)
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        args = self.arguments(max_steps=1, push_to_hub=True, hub_strategy="checkpoint")
        model = BertForMaskedLM(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=4))
        with (
            patch.multiple(
                "huggingface_hub.constants", ENDPOINT=endpoint, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_XET=True
            ),
            patch("transformers.trainer.hf_api", return_value=HfApi(endpoint)),
            patch.dict(os.environ, no_proxy="127.0.0.1"),
        ):
            trainer = Trainer(model, args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])
            trainer.train()
            trainer.push_to_hub()
        self.assertEqual(hub.logins, {f"Bearer {MADE_UP_TOKEN}"})
        self.assertLessEqual({"training_args.bin", "last-checkpoint/training_args.bin"}, dict(hub.files).keys())
        written = [(path, path.read_bytes()) for path in Path(args.output_dir).rglob("*") if path.is_file()]
        self.assertEqual([name for name, data in hub.files + written if MADE_UP_TOKEN.encode() in data], [])

    def test_a_subclass_that_saves_the_arguments_itself_loses_only_the_tokens(self):
        args = self.arguments()
        torch.save(args, file := Path(args.output_dir, "mine.bin"))
        self.assertNotIn(MADE_UP_TOKEN.encode(), file.read_bytes())
        saved = torch.load(file, weights_only=False)
        self.assertEqual((saved.hub_token, saved.eos_token, saved.model_options["revision"]), (None, "</s>", "main"))

    def test_what_is_logged_has_no_token(self):
        args = self.arguments()
        self.assertNotIn(MADE_UP_TOKEN, f"{args} {args.to_json_string()} {args.to_sanitized_dict()}")
        self.assertEqual(args.model_options["token"], MADE_UP_TOKEN)
        self.assertNotIn(MADE_UP_TOKEN, repr(Seq2SeqTrainingArguments(args.output_dir, hub_token=MADE_UP_TOKEN)))

    def test_copies_and_other_processes_keep_the_token(self):
        args = self.arguments()
        for each in (copy.copy(args), copy.deepcopy(args), pickle.loads(ForkingPickler.dumps(args))):
            self.assertEqual((each.hub_token, each.model_options["token"]), (MADE_UP_TOKEN, MADE_UP_TOKEN))
