import json
from pathlib import Path

import numpy as np
import torch

from tests.trainer.resume_helper import PlainStream, Rows, checkpoint, train
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_resume.data.position import Position
from transformers.trainer_resume.data.serialization import Channel, Frozen, Unsaveable, encode, fingerprint


@require_torch
class DataPositionTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = self.get_auto_remove_tmp_dir()

    def saved(self, step):
        position = Position.load(checkpoint(self.folder, step), 0, step)
        return position.epoch, position.batches, position.status

    def test_position_counts_the_trained_batches(self):
        train(self.folder, Rows(), max_steps=5, gradient_accumulation_steps=3)
        expected = [(0, 6, "running"), (0, 8, "drained"), (1, 3, "running")]
        self.assertEqual([self.saved(step) for step in (2, 3, 4)], expected)

    def test_data_without_a_length(self):
        train(self.folder, PlainStream(), max_steps=12)
        self.assertEqual(self.saved(11), (1, 3, "running"))

    def test_resumed_run_counts_on(self):
        train(self.folder, Rows(), max_steps=3)
        train(self.folder, Rows(), resume=checkpoint(self.folder, 3), max_steps=8, save_strategy="epoch")
        self.assertEqual(self.saved(8), (0, 8, "closed"))

    def test_state_is_saved_without_pickle(self):
        state = {"nested": {1: (2, [3.5, None]), "__type__": {b"bytes"}}, "array": np.eye(2), "tensor": torch.ones(2)}
        Position(loader=encode(state)).save(self.folder, 0)
        self.assertEqual(repr(Position.load(self.folder, 0, 0).loader), repr(state))
        with self.assertRaises(Unsaveable):
            encode({"rows": Rows()})

    def test_an_earlier_format_is_brought_up_to_date(self):
        stored = {"version": 1, "settings": {"the batch size": 4}, "loader": {"generators": {"rows": [{}, {}]}}}
        Path(self.folder, "data_state_0.json").write_text(json.dumps(stored), encoding="utf-8")
        position = Position.load(self.folder, 0, 0)
        changed = position.changed_settings({"batch_size": 8, "processes": 2})
        self.assertEqual(changed, {"batch_size": "the batch size was 4 and is now 8"})
        self.assertEqual((position.loader["origin"], position.loader["drawn"]), ({}, {"rows": []}))

    def test_unchanged_part_is_sent_once(self):
        part, sender, receiver = Frozen([1, 2]), Channel(), Channel()
        for sent in (part, part.token):
            state = sender.send(Frozen({"buffer": part}))
            self.assertEqual(state.parts, [sent])
            self.assertEqual(receiver.receive(state).thaw()["buffer"].thaw(), [1, 2])

    def test_fingerprint_follows_the_content(self):
        tensors = [torch.ones(2), torch.ones(2), torch.ones(1, 2), torch.zeros(2)]
        self.assertEqual(len({fingerprint({"input_ids": each}) for each in tensors}), 3)
