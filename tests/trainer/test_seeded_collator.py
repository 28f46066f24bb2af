import os
import unittest
from unittest.mock import patch

import numpy as np

from transformers import is_torch_available, set_seed
from transformers.data.denoising.seeded_collator import SeededCollatorMixin
from transformers.testing_utils import require_torch


if is_torch_available():
    from torch.utils.data import DataLoader


class Draw(SeededCollatorMixin):
    def __init__(self, seed=None):
        self.seed = seed

    def __call__(self, rows=None):
        return self.get_generator().random()


class SeededCollatorTest(unittest.TestCase):
    def test_a_seed_gives_one_sequence_and_leaves_the_global_state_alone(self):
        set_seed(1)
        untouched = np.random.random()
        set_seed(1)
        first, second = Draw(0), Draw(0)
        draws = [first(), first()]
        self.assertEqual(draws, [second(), second()])
        self.assertNotEqual(*draws)
        self.assertEqual(np.random.random(), untouched)

    def test_without_a_seed_the_global_state_decides(self):
        draw = Draw()
        set_seed(1)
        draws = [draw(), draw()]
        set_seed(1)
        self.assertEqual(draws, [draw(), draw()])
        self.assertNotEqual(*draws)

    def test_a_generator_that_was_put_in_is_used(self):
        draw = Draw(0)
        draw()
        draw.generator = np.random.default_rng(5)
        self.assertEqual(draw(), np.random.default_rng(5).random())

    def test_ranks_differ(self):
        first = Draw(0)()
        with patch.dict(os.environ, RANK="1"):
            self.assertNotEqual(Draw(0)(), first)

    @require_torch
    def test_workers_and_epochs_differ_even_after_use_in_the_main_process(self):
        draw = Draw(0)
        draw()
        loader = DataLoader(range(4), num_workers=2, collate_fn=draw)
        set_seed(1)
        draws = [*loader, *loader]
        self.assertEqual(len(set(draws)), 8)
        set_seed(1)
        self.assertEqual([*loader], draws[:4])
