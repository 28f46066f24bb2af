"""The rows of a step and their noise, however they are shared out."""

import gzip
import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import numpy as np
from parameterized import parameterized

from tests.pretraining.families_helper import FAMILIES, OBJECTIVES
from tests.pretraining.pretrain_helper import PretrainCase, make_texts, weights, write_corpus
from transformers import ByT5Tokenizer
from transformers.data.corpus.blocks import Block, plan_blocks
from transformers.data.corpus.reading import CorpusFile
from transformers.pretraining.data import steps
from transformers.pretraining.data.lanes import LaneReader, LaneRows, LaneSource
from transformers.pretraining.data.loader import StepLoader
from transformers.pretraining.data.shards import FileShards, StreamShards
from transformers.pretraining.data.shares import Bookmark, Shares
from transformers.pretraining.distributed.group import Processes
from transformers.trainer_resume.data.serialization import decode, encode


def numbered(count, start=0):
    return [f"{number} {'x' * (number * 7 % 40)}".strip() for number in range(start, start + count)]


def shards_of(kind, texts, name="numbers"):
    if kind in ("stream", "shuffled"):
        stream = datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(num_shards=min(3, len(texts)))
        return StreamShards(stream.shuffle(seed=0, buffer_size=9) if kind == "shuffled" else stream, 0)
    content = "\n".join(texts).encode()
    Path(path := f"{name}.{kind}").write_bytes(gzip.compress(content) if kind.endswith("gz") else content)
    return FileShards(name, plan_blocks([CorpusFile(path)], None, None), None)


def to_numbers(documents):
    return np.array([int(text.split()[0]) for text in documents], dtype=np.int32)


KINDS = ["txt", "txt.gz", "stream", "shuffled"]


class LanesTest(PretrainCase):
    @parameterized.expand(KINDS)
    def test_the_lanes_share_out_each_document_once_an_epoch(self, kind):
        for count, lanes in ((1, 4), (900, 1), (900, 7), (2000, 16)):
            shares = Shares(shards_of(kind, numbered(count)), lanes, [0], 100, dict.fromkeys(range(lanes), Bookmark()))
            epochs = [
                [[text for texts, _ in shares.read(lane, Bookmark(epoch)) for text in texts] for lane in range(lanes)]
                for epoch in range(2)
            ]
            for epoch in epochs:
                self.assertEqual(Counter(text for share in epoch for text in share), Counter(numbered(count)))
                self.assertLess(max(map(len, epoch)), 1.2 * count / lanes + 1)
            self.assertTrue(count == 1 or lanes == 1 or epochs[0] != epochs[1])

    @parameterized.expand(KINDS)
    def test_any_process_goes_on_with_any_lane_from_any_row(self, kind):
        def make():
            sources = [
                LaneSource("a", shards_of(kind, numbered(300)), 0.8),
                LaneSource("b", shards_of("txt", numbered(9, 900), "b"), 0.2),
            ]
            return LaneRows(sources, to_numbers, length=5, lanes=6, buffer=60, seed=3)

        expected, _ = LaneReader(make(), range(6)).take(range(200))
        rng, found, state = random.Random(0), {}, None
        while (start := len(found)) < 200:
            rows, readers, places = (
                make(),
                rng.choice([1, 2, 3, 6]),
                range(start, min(start + rng.randint(1, 40), 200)),
            )
            self.assertEqual(rows.restore(state) if state else [], [])
            for reader in [LaneReader(rows, range(index, 6, readers)) for index in range(readers)]:
                taken, moved = reader.take(places)
                found |= taken
                rows.cursors |= moved
            state = json.loads(json.dumps(encode(rows.state(rows.cursors))), object_hook=decode)
        np.testing.assert_equal(found, expected)

    def test_no_token_is_lost_and_a_limit_repeats_its_rows(self):
        def take(count, limit):
            rows = LaneRows([LaneSource("a", shards_of("txt", numbered(600)), limit=limit)], to_numbers, 7, 3, 40, 0)
            return LaneReader(rows, range(3)).take(range(count))[0].values()

        counts = Counter(np.concatenate(list(take(857, None))).tolist())
        self.assertEqual((counts.keys(), min(counts.values()) >= 9), (set(range(600)), True))
        self.assertEqual(len({tuple(row) for row in take(100, 10)}), 10)

    def test_a_single_compressed_file_is_read_once_and_each_rank_tokenizes_its_share(self):
        shards, encoded = shards_of("txt.gz", numbered(9000)), []
        rows = LaneRows(
            [LaneSource("a", shards)], lambda texts: encoded.extend(texts) or to_numbers(texts), 20, 8, 64, 0
        )
        for ranks in (1, 2, 4):
            encoded.clear()
            with patch.object(Block, "documents", autospec=True, side_effect=Block.documents) as reads:
                LaneReader(rows, range(0, 8, ranks)).take(range(400))
            self.assertEqual(reads.call_count, 1)
            self.assertLess(len(encoded), 1.05 * 400 * 20 / ranks)

    def test_a_resume_does_not_map_the_users_stream_again(self):
        mapped = []
        stream = datasets.Dataset.from_dict({"text": numbered(3000)}).to_iterable_dataset()
        rows = LaneRows(
            [LaneSource("a", StreamShards(stream.map(lambda row: mapped.append(1) or row), 0))],
            to_numbers,
            5,
            2,
            16,
            0,
        )
        rows.cursors = LaneReader(rows, range(2)).take(range(400))[1]
        mapped.clear()
        LaneReader(rows, range(2)).take(range(400, 402))
        self.assertLess(len(mapped), 150)

    def test_a_source_without_text_is_an_error(self):
        rows = LaneRows([LaneSource("a", shards_of("txt", numbered(5)))], lambda _: to_numbers([]), 5, 2, 16, 0)
        with self.assertRaises(ValueError):
            LaneReader(rows, range(2)).take(range(1))


def examples_by_step(order, processes, batch_size, workers):
    """The first two steps' examples in all processes, without their padding."""
    found = [Counter() for _ in range(2)]
    for rank in range(processes):
        args = SimpleNamespace(process_index=rank, world_size=processes, dataloader_num_workers=workers)
        args.dataloader_prefetch_factor = args.dataloader_multiprocessing_context = args.dataloader_pin_memory = None
        if order.is_stream:
            order.rows.cursors = {}
        loader = StepLoader(order, args, batch_size, Processes([0], 0))
        batches, per_step = iter(loader), order.step_rows // processes // batch_size
        for step in found:
            for batch in islice(batches, per_step):
                mask = batch.get("attention_mask", batch["input_ids"] >= 0) > 0
                for ids, is_kept, labels in zip(batch["input_ids"], mask, batch["labels"]):
                    step[tuple(ids[is_kept].tolist()), tuple(labels[labels >= 0].tolist())] += 1
            loader.commit()
    return found


class OrderTest(PretrainCase):
    def rows_trained(self, **flags):
        rows, corrupt = [], steps.StepExamples._corrupt

        def noted(examples, by_place, *args):
            rows.extend(row.tobytes() for row in by_place.values())
            return corrupt(examples, by_place, *args)

        with patch.object(steps.StepExamples, "_corrupt", noted):
            self.train(**flags)
        return rows

    @parameterized.expand([(objective, index % 2) for index, objective in enumerate(OBJECTIVES)] + [("ul2", 0)])
    def test_a_step_depends_on_neither_the_processes_nor_the_batch_nor_the_workers(self, objective, is_streamed):
        write_corpus(count=900)
        flags = {"streaming": True, "stream_lanes": 12} if is_streamed else {}
        with patch.object(StepLoader, "close", autospec=True) as close:
            self.train(**flags, **FAMILIES["t5"], objective=objective, total_batch_size=72, max_steps=1)
        order = close.call_args.args[0].order
        expected = examples_by_step(order, 1, 72, 0)
        self.assertEqual([len(step) for step in expected], [72, 72])
        for hardware in ((1, 8, 2), (3, 4, 0), (8, 9, 0)):
            self.assertEqual(examples_by_step(order, *hardware), expected, hardware)

    @parameterized.expand([(3,), (16,)])
    def test_another_total_batch_goes_on_with_the_next_unseen_row(self, size):
        flags = {"max_steps": None, "num_train_epochs": 2, "max_train_samples": 40, "total_batch_size": 4}
        expected = self.rows_trained(**flags)
        self.assertEqual([len(set(expected[:40])), len(set(expected)), len(expected)], [40, 40, 80])
        flags |= {"total_batch_size": size, "output_dir": "branch", "save_steps": 1}
        rows = self.rows_trained(**flags, resume_from_checkpoint="out/checkpoint-4")
        self.assertEqual(rows, expected[16:40][: 24 // size * size] + expected[40:][: 40 // size * size])
        self.train(**flags | {"output_dir": "again"}, resume_from_checkpoint="branch/checkpoint-5")
        self.assertEqual(weights("again"), weights("branch"))

    @parameterized.expand([({"total_batch_size": 3},), ({"shuffle_buffer_size": 9000},), ({"data_seed": 1},)])
    def test_a_stream_goes_on_under_other_flags_unless_its_order_changes(self, changes):
        write_corpus(count=900)
        flags = {"streaming": True, "total_batch_size": 4, "tokenizer_name": "bytes"}
        expected = self.rows_trained(**flags)
        rows = self.rows_trained(**flags | changes, resume_from_checkpoint="out/checkpoint-2")
        self.assertEqual(rows == expected[8:][: len(rows)], "data_seed" not in changes)

    @parameterized.expand([(True,), (False,)])
    def test_without_its_position_a_checkpoint_resumes_by_its_step(self, is_streamed):
        flags = {"streaming": is_streamed, "save_checksums": False}
        self.train(**flags)
        Path("out/checkpoint-4/data_state_0.json").unlink()
        self.train(**flags, resume_from_checkpoint="out/checkpoint-4", output_dir="branch")
        self.assertEqual(weights("branch"), weights("out"))

    @parameterized.expand([(True,), (False,)])
    def test_a_table_can_go_on_as_a_stream_and_a_stream_as_a_table(self, is_streamed):
        self.train(streaming=is_streamed, max_train_samples=8)
        self.train(streaming=not is_streamed, resume_from_checkpoint="out/checkpoint-4")
        self.assertEqual(self.steps, [5, 6])

    def test_a_users_stream_with_noise_of_its_own_resumes_exactly_with_other_workers(self):
        def make():
            stream = datasets.Dataset.from_dict({"text": make_texts(600)}).to_iterable_dataset(num_shards=2)
            stream = stream.map(lambda row: {"text": f"{row['text']} {random.randrange(99)}"})
            return {
                "train_file": None,
                "train_dataset": stream,
                "eval_dataset": make_texts(seed=1),
                "tokenizer": ByT5Tokenizer(),
            }

        self.train(**make(), shuffle_buffer_size=16)
        self.train(**make(), resume_from_checkpoint="out/checkpoint-4", output_dir="branch", dataloader_num_workers=2)
        self.assertEqual(weights("branch"), weights("out"))
