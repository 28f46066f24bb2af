from parameterized import parameterized
from torch.utils.data import DataLoader

from tests.trainer.resume_helper import OWNING_COLLATORS, OwnGenerators, Rows, draw, mlm_data, noisy_stack, stack
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_resume.data.randomness import Noise, PrivateGlobals, get_global_states
from transformers.trainer_resume.data.seeded_batches import IndexedBatches


def seeded_batches(dataset, collator=stack, seed=0, rank=0):
    """A function that gives the first two rows as a batch, made at some epoch and position."""
    loader = DataLoader(dataset, 2, collate_fn=collator)
    batches = IndexedBatches(loader, Noise(dataset, seed), Noise(collator, seed), rank)
    return lambda epoch, position: str(batches[epoch, position, [0, 1]].batch["input_ids"].tolist())


@require_torch
class SeededBatchesTest(TestCasePlus):
    def assert_follows_from_the_place(self, batch):
        places = [(0, 0), (0, 1), (1, 0)]
        forwards = [batch(*place) for place in places]
        self.assertEqual([batch(*place) for place in reversed(places)], forwards[::-1])
        self.assertEqual(len(set(forwards)), 3)

    def test_global_generators(self):
        self.assert_follows_from_the_place(seeded_batches(Rows(noisy=True)))
        self.assert_follows_from_the_place(seeded_batches(Rows(), noisy_stack))

    @parameterized.expand(OWNING_COLLATORS)
    def test_generator_that_the_collator_owns(self, _, make):
        self.assert_follows_from_the_place(seeded_batches(Rows(), make()))

    @parameterized.expand([(None,), (5,)])
    def test_masked_language_modeling(self, seed):
        self.assert_follows_from_the_place(seeded_batches(**mlm_data(seed)))

    def test_each_seed_and_the_rank_count(self):
        def first(own=0, **more):
            return seeded_batches(Rows(), OwnGenerators(own), **more)(0, 0)

        self.assertEqual(first(), first())
        self.assertEqual(len({first(), first(own=1), first(seed=1), first(rank=1)}), 4)

    def test_no_generator_advances(self):
        collator, before = OwnGenerators(), repr(get_global_states())
        seeded_batches(Rows(noisy=True), collator)(0, 0)
        self.assertEqual(repr(get_global_states()), before)
        self.assertEqual(collator.draw(), OwnGenerators().draw())

    def test_private_generators_go_on_where_they_were(self):
        private, inside = PrivateGlobals(get_global_states()), []
        outside = [draw(), draw()]
        for _ in range(2):
            with private:
                inside.append(draw())
            draw()
        self.assertEqual(inside, outside)
