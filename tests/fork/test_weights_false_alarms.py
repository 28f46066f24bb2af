import torch
from parameterized import parameterized

from tests.trainer.weights_helper import WeightsCase, assert_same, edit_weights, tiny, warnings_said
from transformers.testing_utils import require_torch


@require_torch
class FalseMissingKeysTest(WeightsCase):
    # Marian also has `_keys_to_ignore_on_save`.
    @parameterized.expand(["t5", "bart", "bert", "marian"])
    def test_sound_checkpoint_is_quiet(self, family):
        with warnings_said() as said:
            self.assert_restores(tiny(family), tiny(family, seed=1))
        self.assertEqual(said, [])

    def test_buffer_of_an_earlier_release_is_quiet(self):
        checkpoint, unbroken = self.trained(tiny("bert"))
        edit_weights(checkpoint, lambda saved: saved | {"bert.embeddings.position_ids": torch.arange(512)[None]})
        with warnings_said() as said:
            assert_same(self.resumed(tiny("bert", seed=1), checkpoint)[2], unbroken[2])
        self.assertEqual(said, [])
