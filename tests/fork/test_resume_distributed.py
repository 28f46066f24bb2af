"""Two processes on the CPU."""

import os
import unittest

from tests.trainer.ranks_helper import on_ranks
from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.utils import is_accelerate_available, is_datasets_available


if is_torch_available() and is_datasets_available():
    from tests.trainer.resume_helper import (
        OwnGenerators,
        PlainStream,
        Rows,
        StatefulStream,
        assert_resumes,
        checkpoint,
        noisy_stack,
        train,
        warnings_logged,
    )
    from tests.trainer.resume_streams_helper import add_noise, generated, keep_most, tabled


OWN_SHARE = {"accelerator_config": {"dispatch_batches": False}}


def cases():
    def ragged():
        return Rows(noisy=True, ragged=True)

    def shuffled(shards, size):
        return lambda: tabled(shards, size).shuffle(seed=0, buffer_size=8).map(add_noise)

    def filtered():
        return generated(1, 30).filter(keep_most, fn_kwargs={"noisy": True}).shuffle(seed=0, buffer_size=4)

    return {
        "random": (ragged, {}),
        "unseedable": (ragged, {"accelerator_config": {"use_seedable_sampler": False}}),
        "group_by_length": (ragged, {"train_sampling_strategy": "group_by_length"}),
        "batch_rebalance": (ragged, {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2}),
        "dispatched_rows": (lambda: Rows(21, noisy=True), {"accelerator_config": {"dispatch_batches": True}}),
        # An odd number of rows, so that the last batch is filled up from the first.
        "dispatched_stream": (shuffled(3, 7), {}),
        "dispatched_from_workers": (shuffled(4, 6), {"dataloader_num_workers": 2}),
        "split_batches": (
            shuffled(3, 7),
            {"per_device_train_batch_size": 6, "accelerator_config": {"split_batches": True}},
        ),
        "stream_by_shards": (shuffled(4, 6), OWN_SHARE),
        "stream_by_rows": (filtered, OWN_SHARE),
        "stateful_by_rows": (lambda: StatefulStream(noisy=True), OWN_SHARE),
        "replayed": (lambda: PlainStream(21, noisy=True), {"replays": True}),
    }


def run_in_each_process(folder):
    report = {}
    for name, (make, args) in cases().items():
        if name == "batch_rebalance" and not is_accelerate_available("1.14.0"):
            continue  # It refuses this sampler, also on stock.
        data = lambda: {"dataset": make(), "collator": noisy_stack}  # noqa: B023, E731
        report[name] = assert_resumes(f"{folder}/{name}", data, [1, 3, 4, 6], max_steps=9, **args).batches
    same_rows = [{"input_ids": [0]}] * 12
    report["noise"] = train(f"{folder}/noise", same_rows, OwnGenerators(), max_steps=4, save_total_limit=1).batches
    with warnings_logged() as said:
        train(f"{folder}/grown", StatefulStream(), resume=checkpoint(f"{folder}/alone", 4), max_steps=6)
    report["said"] = said
    return report


@require_torch
@unittest.skipUnless(is_datasets_available(), "needs datasets")
class DistributedResumeTest(TestCasePlus):
    def test_two_processes(self):
        folder = self.get_auto_remove_tmp_dir()
        train(f"{folder}/alone", StatefulStream(), max_steps=4)
        first, second = on_ranks(2, run_in_each_process, folder)
        noise = [tuple(row) for report in (first, second) for batch in report["noise"] for row in batch]
        self.assertEqual(len(set(noise)), 24, "noise repeats between ranks or epochs")
        self.assertEqual(os.listdir(f"{folder}/noise"), ["checkpoint-4"])
        for name in ("stream_by_shards", "dispatched_from_workers", "stream_by_rows"):
            rows = [row[0] for report in (first, second) for batch in report[name][:3] for row in batch]
            self.assertEqual(len(set(rows)), 18, f"ranks share rows in {name}")
        self.assertIn("the number of processes was 1 and is now 2", "\n".join(first["said"]))

        with warnings_logged() as said:
            train(f"{folder}/shrunk", Rows(), resume=checkpoint(f"{folder}/random/unbroken", 3), max_steps=9)
        self.assertIn("the number of processes was 2 and is now 1", "\n".join(said))
