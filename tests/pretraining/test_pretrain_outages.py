"""A dataset that is streamed from a Hub which stops answering."""

import bz2
import gzip
import io
import json
import lzma
import os
import socket
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import datasets
import zstandard
from huggingface_hub import HfFileSystem, HfFileSystemFile
from huggingface_hub.errors import HfHubHTTPError
from parameterized import parameterized

from tests.pretraining.hub_helper import DatasetHub
from tests.pretraining.pretrain_helper import make_texts, read, weights
from tests.pretraining.processes_helper import PORTABLE, ProcessesCase
from tests.trainer.ranks_helper import on_ranks
from transformers import TrainerCallback, pretrain


FLAGS = {"streaming": True, "tokenizer_name": "bytes", "shuffle_buffer_size": 8, "max_seq_length": 256}
FLAGS |= {"max_steps": 20, "save_strategy": "no", "train_file": None}
FLAGS |= {"total_batch_size": 32, "per_device_train_batch_size": 32, "stream_lanes": 2}
FLAGS["config_overrides"] = "d_model=4,d_ff=4,d_kv=4,num_heads=1,num_layers=1,dropout_rate=0"
# One more than huggingface_hub bears by itself.
AN_OUTAGE = 6


def as_file(suffix, texts):
    if suffix == "parquet":
        datasets.Dataset.from_dict({"text": texts}).to_parquet(content := io.BytesIO(), batch_size=100)
        return content.getvalue()
    kind, _, compression = suffix.partition(".")
    lines = "".join(f"{text if kind == 'txt' else json.dumps({'text': text})}\n" for text in texts).encode()
    packers = {"": bytes, "gz": gzip.compress, "xz": lzma.compress, "zst": zstandard.compress}
    return bz2.compress(lines, 1) if compression == "bz2" else packers[compression](lines)


def only_loopback(host, *args, look_up=socket.getaddrinfo, **kwargs):
    assert host == "127.0.0.1", host
    return look_up(host, *args, **kwargs)


@contextmanager
def reaching(url):
    """Downloads and parsed chunks are small, and nothing waits."""
    settings = {
        "huggingface_hub.constants.ENDPOINT": url,
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "huggingface_hub.constants.HF_HUB_OFFLINE": False,
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
        "socket.getaddrinfo": only_loopback,
        "datasets.config.HF_ENDPOINT": url,
        "datasets.config.HF_HUB_OFFLINE": False,
        "time.sleep": lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.001)),
    }
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(patch(name, value))
        stack.enter_context(patch.object(HfFileSystemFile, "DEFAULT_BLOCK_SIZE", 2**12))
        stack.enter_context(patch.dict(os.environ, NO_PROXY="*", no_proxy="*"))
        stack.callback(HfFileSystem.clear_instance_cache)
        HfFileSystem.clear_instance_cache()
        yield


def stream_of(name):
    builder = {"txt": "text", "jsonl": "json", "parquet": "parquet"}[name.split(".")[1]]
    options = {} if builder == "parquet" else {"chunksize": 2**13}
    return datasets.load_dataset(builder, data_files=f"hf://datasets/me/text/{name}", streaming=True, **options)


class Outage(TrainerCallback):
    def __init__(self, hub, failures):
        self.hub, self.failures = hub, failures

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.hub.failures = self.failures


class OutageTest(ProcessesCase):
    # By whether the file is the shorter Parquet one. All others have the same rows.
    calm = {}

    def calm_weights(self):
        if (key := self.name.endswith("parquet")) not in self.calm:
            self.stream(output_dir="calm")
            self.calm[key] = weights("calm")
        return self.calm[key]

    def serve(self, suffix, status=None):
        self.name = f"train.{suffix}"
        # A block of bzip2 or Zstandard holds over 100 kB. Parquet is fetched far ahead, and only again in a new epoch.
        texts = make_texts(1000 if suffix == "parquet" else 5000)
        self.hub = self.enterContext(DatasetHub({self.name: as_file(suffix, texts)}))
        self.hub.status = status
        self.enterContext(reaching(self.hub.url))

    def stream(self, failures=0, **changes):
        flags = PORTABLE | FLAGS | {"eval_dataset": make_texts(20, seed=1)} | changes
        return self.call(train_dataset=stream_of(self.name), callbacks=[Outage(self.hub, failures)], **flags)

    @parameterized.expand(
        [("jsonl.gz", None), ("txt.gz", None), ("txt.xz", 504), ("jsonl.zst", 500), ("txt.bz2", None)]
        + [("parquet", 503), ("txt", 429)]
    )
    def test_an_outage_changes_no_row(self, suffix, status):
        self.serve(suffix, status)
        self.stream(3 * AN_OUTAGE)
        self.assertEqual((self.hub.failures, weights("out")), (0, self.calm_weights()))

    def test_if_it_lasts_the_run_saves_and_is_continued(self):
        self.serve("txt.gz", 503)
        calm = self.calm_weights()
        with self.assertRaisesRegex(ConnectionError, "503"):
            self.stream(10**6, dataloader_num_workers=1)
        stopped, self.hub.failures = self.steps[-1], 0
        self.assertEqual(read("out/run_flags.json")["stage"], "training")
        self.stream()
        self.assertEqual((self.steps[0], weights("out")), (stopped + 1, calm))

    def test_a_refusal_is_not_waited_out(self):
        self.serve("txt.gz", 403)
        with self.assertRaises(HfHubHTTPError):
            self.stream(10)
        self.assertEqual(self.hub.failures, 9)

    def test_all_processes_save_when_one_cannot_read(self):
        self.on(1, FLAGS | unreliable() | {"output_dir": "calm"})
        self.assertEqual(on_ranks(2, stop_in_the_last_rank), [True, True])
        ((steps, _),) = self.on(1, FLAGS | unreliable())
        self.assertTrue(1 < steps[0] < steps[-1])
        self.assert_same_model("out", "calm")


def rows(texts):
    for text in texts:
        if os.environ.get("RANK") == "1" and os.environ.get("IS_DOWN"):
            raise ConnectionResetError
        yield {"text": text}


def unreliable():
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"texts": tuple(make_texts(2000))})
    return {"train_dataset": stream, "eval_dataset": make_texts(20, seed=1)}


class GoesDown(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        os.environ["IS_DOWN"] = "yes"


def stop_in_the_last_rank():
    try:
        with patch("transformers.pretraining.data.outages._WAITS", [0]):
            pretrain(**PORTABLE | FLAGS | unreliable(), callbacks=[GoesDown()])
    except ConnectionError:
        return True
