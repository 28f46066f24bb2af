"""The steady schedule, making a run longer, and continuing the model of a run."""

import shutil
from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from tests.pretraining.pretrain_helper import FLAGS, SHORT, PretrainCase, read, weights, write_corpus
from transformers import Trainer
from transformers.testing_utils import require_torch


STEADY = {"lr_scheduler_type": "warmup_stable_decay", "max_steps": 10, "warmup_steps": 2, "save_steps": 4}


def checkpoints(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


@require_torch
class SteadyScheduleTest(PretrainCase):
    def steady(self, **changes):
        return self.train(**STEADY | changes)

    def shares(self):
        return [round(rate / max(self.watcher.rates), 2) for rate in self.watcher.rates]

    def test_it_works_alone(self):
        self.steady()
        self.assertEqual(self.shares(), [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
        self.assertEqual(checkpoints(), [4, 6, 8, 10])

    def test_a_decay_of_ones_own_is_followed_and_has_its_checkpoint(self):
        self.steady(lr_scheduler_kwargs={"num_decay_steps": 3})
        self.assertEqual((self.shares()[-4:], checkpoints()), ([1, 1, 0.75, 0.25], [4, 7, 8, 10]))

    @parameterized.expand(
        [({"save_total_limit": 1}, [6, 10]), ({"save_total_limit": 3}, [6, 8, 10]), ({"save_strategy": "no"}, [])]
    )
    def test_the_checkpoint_before_the_decay_stays_unless_none_is_wanted(self, flags, kept):
        self.steady(**flags)
        self.assertEqual(checkpoints(), kept)

    @parameterized.expand([({},), ({"streaming": True},), ({"data_order": "trainer"},), ({"objective": "mlm"},)])
    def test_a_longer_run_ends_as_one_that_was_planned_so(self, flags):
        if "objective" in flags:
            flags = flags | {
                "config_overrides": "vocab_size=300,hidden_size=8,intermediate_size=8,num_hidden_layers=1"
            }
        self.steady(**flags, max_steps=20, output_dir="planned")
        self.steady(**flags, save_total_limit=1)
        short = weights("out")
        self.call(resume_from_checkpoint="out", max_steps=15)
        self.assertEqual((self.steps[0], weights("out/_earlier/1")), (7, short))
        self.call(resume_from_checkpoint="out", max_steps=20, kill_at=18)
        self.assertEqual(self.steps[0], 10)
        self.call(resume_from_checkpoint="out", max_steps=20)
        self.assertEqual((self.steps[0], weights("out"), checkpoints()), (17, weights("planned"), [12, 20]))

    def test_the_warm_up_and_all_rates_stay_those_that_the_run_began_with(self):
        """Under the linear schedule, the embeddings' rate falls with a length of over 1,000 steps."""
        self.steady(max_steps=40, warmup_steps=0.05, kill_at=27)
        self.call(resume_from_checkpoint="out", max_steps=4000, kill_at=29)
        self.assertEqual((self.steps, self.shares()), ([25, 26, 27, 28], [1] * 4))
        self.steady(max_steps=4000, warmup_steps=2, output_dir="planned", kill_at=29)
        self.assertEqual(weights("out/checkpoint-28"), weights("planned/checkpoint-28"))

    def test_more_epochs_and_a_branch_go_back_too(self):
        epochs = {"max_steps": None, "max_train_samples": 20}
        self.steady(**epochs, num_train_epochs=4, output_dir="planned")
        self.steady(**epochs, num_train_epochs=2)
        self.call(resume_from_checkpoint="out", num_train_epochs=4, output_dir="branch")
        self.assertEqual((self.steps[0], weights("branch"), checkpoints()), (7, weights("planned"), [4, 6, 8, 10]))

    @parameterized.expand([(["corpus.txt", "more.txt"],), (["corpus.txt"],)])
    def test_added_text_is_trained_on_from_before_the_decay(self, files):
        self.steady()
        before = weights("out")
        write_corpus("more.txt", seed=1)
        if len(files) == 1:
            write_corpus(count=300)
        self.call(resume_from_checkpoint="out", train_file=files)
        self.assertEqual((self.steps, self.shares()), ([7, 8, 9, 10], [1, 0.75, 0.5, 0.25]))
        self.assertNotEqual(weights("out"), before)
        self.call(resume_from_checkpoint="out", train_file=files)
        self.assertEqual(self.steps, [])

    def test_without_that_checkpoint_it_goes_on_from_the_newest(self):
        self.steady()
        shutil.rmtree("out/checkpoint-6")
        write_corpus("more.txt", seed=1)
        self.assert_refused("all its steps", self.call, resume_from_checkpoint="out", train_file="more.txt")
        self.call(resume_from_checkpoint="out", max_steps=12)
        self.assertEqual(self.steps, [11, 12])

    def test_a_shortened_run_decays_from_where_it_is(self):
        self.steady(max_steps=40, kill_at=21)
        self.call(resume_from_checkpoint="out", max_steps=28, output_dir="unbroken")
        self.assertEqual(self.shares(), [round(left / 8, 2) for left in range(8, 0, -1)])
        self.call(resume_from_checkpoint="out", max_steps=28, kill_at=26)
        self.call(resume_from_checkpoint="out", max_steps=28)
        self.assertEqual((self.steps[0], weights("out")), (25, weights("unbroken")))

    def test_fewer_steps_do_not_undo_a_finished_run(self):
        self.steady()
        self.assert_refused("cannot be 8", self.call, resume_from_checkpoint="out", max_steps=8)


@require_torch
class ContinuedModelTest(PretrainCase):
    def further(self, source="out", **flags):
        flags = SHORT | {"train_file": "corpus.txt", "output_dir": f"{source}-on", "max_steps": 40} | flags
        self.call(source, **flags, kill_at=5)
        return self.watcher.args, read(f"{source}-on/run_flags.json")["plan"]

    @parameterized.expand([({"optim": "muon"},), ({"optim": "adamw_rms", "learning_rate": 0.008},), ({},)])
    def test_it_gets_its_runs_optimizer_and_a_warm_up(self, flags):
        self.train(**flags)
        first = read("out/run_flags.json")["plan"]
        args, plan = self.further()
        for name in ("optim", "optim_args", "embedding_rate", "weight_decay", "adam_beta1", "position_decay"):
            self.assertEqual(plan[name], first[name])
        self.assertEqual((args.optim, args.learning_rate), (first["optim"], first["learning_rate"] / 4))
        self.assertEqual([rate / args.learning_rate for rate in self.watcher.rates[:3]], [0, 0.5, 1])

    def test_it_does_not_replay_the_batches_that_the_model_has_seen(self):
        def batches(*source, **flags):
            with patch.object(Trainer, "training_step", autospec=True, side_effect=Trainer.training_step) as step:
                self.call(*source, **flags)
            return {str(call.args[2]["input_ids"].tolist()) for call in step.call_args_list}

        flags = SHORT | {"train_file": "corpus.txt"}
        seen = [batches(**FLAGS), batches("out", **flags | {"output_dir": "second"})]
        seen.append(batches("second", **flags | {"output_dir": "third"}))
        self.assertEqual(len(set().union(*seen)), 18)
        self.assertEqual(batches("out", **flags | {"output_dir": "again"}, data_seed=42), seen[0])

    def test_a_score_alone_keeps_the_data_seed(self):
        self.train()
        self.call("out", train_file="corpus.txt", do_eval=True, use_cpu=True, max_eval_samples=4, output_dir="score")
        self.assertIsNone(read("score/run_flags.json")["plan"].get("data_seed"))

    def test_its_resume_is_exact_and_the_rate_falls_only_once(self):
        self.train(optim="muon")
        flags = SHORT | {"train_file": "corpus.txt"}
        self.call("out", **flags | {"output_dir": "whole"})
        rate = self.watcher.args.learning_rate
        self.call("out", **flags | {"output_dir": "broken"}, kill_at=4)
        self.call(resume_from_checkpoint="broken")
        self.assertEqual(weights("broken"), weights("whole"))
        self.assertEqual(self.further("whole")[0].learning_rate, rate)

    @parameterized.expand([({"optim": "adafactor"}, "adafactor", 0.001), ({"learning_rate": 0.003}, "muon", 0.003)])
    def test_a_flag_wins(self, flags, optim, rate):
        self.call(**FLAGS, optim="muon")
        args, plan = self.further(**flags)
        self.assertEqual((args.optim, args.learning_rate), (optim, rate))
        self.assertEqual(bool(plan.get("embedding_rate")), optim == "muon")
