from dataclasses import FrozenInstanceError, asdict
from unittest.mock import patch

from parameterized import parameterized

from tests.pretraining.pretrain_helper import WIDE, PretrainCase, read
from transformers.pretraining.settings.plan import make_plan


def state_of(plan):
    groups = [asdict(group) for group in (plan.model, plan.corpus, plan.objective, plan.run)]
    return repr([plan.given, plan.values, plan.chosen, groups, plan.training.to_dict()])


class FrozenPlanTest(PretrainCase):
    def train_with_plan(self, **flags):
        def make_and_note(*args):
            self.plan = make_plan(*args)
            self.state = state_of(self.plan)
            return self.plan

        with patch("transformers.pretraining.run.make_plan", make_and_note):
            self.train(**flags)

    @parameterized.expand([({"save_total_limit": 1},), ({"streaming": True, "total_batch_size": 8},)])
    def test_a_run_leaves_its_plan_as_it_was_and_records_the_choices(self, flags):
        self.train_with_plan(**WIDE, **flags)
        self.assertEqual(state_of(self.plan), self.state)
        # Without the model, the optimizer would be Muon.
        self.assertEqual(
            [self.plan.chosen["optim"], self.plan.training.optim, self.watcher.args.optim], ["adamw_rms"] * 3
        )
        recorded = read("out/run_flags.json")["plan"]
        self.assertEqual({name: recorded[name] for name in self.plan.chosen}, dict(self.plan.chosen))

    def test_a_plan_cannot_be_written_to(self):
        self.train_with_plan(max_steps=1)
        for part, name in [(self.plan, "run"), (self.plan.run, "embedding_rate"), (self.plan.model, "init")]:
            self.assertRaises(FrozenInstanceError, setattr, part, name, None)
        for mapping in (self.plan.given, self.plan.values, self.plan.chosen):
            with self.assertRaises(TypeError):
                mapping["seed"] = 0
