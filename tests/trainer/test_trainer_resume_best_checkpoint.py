import shutil

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, ResumeCase, TinyRun, tiny_trainer


@require_torch
class ResumeBestCheckpointTest(ResumeCase):
    def setUp(self):
        super().setUp()
        self.options = WORSENING | {"eval_steps": 4, "load_best_model_at_end": True}
        self.unbroken = self.first(**self.options)

    def go_on(self, folder, checkpoint, **more):
        return TinyRun(tiny_trainer(self.folder / folder, **self.options, **more), checkpoint)

    def test_a_moved_run_loads_its_best_model(self):
        (self.folder / "first").rename(self.folder / "moved")
        for folder in ("moved", "elsewhere"):
            resumed = self.go_on(folder, self.checkpoint(8, "moved"))
            self.assertEqual(resumed.trainer.state.best_model_checkpoint, self.checkpoint(4, "moved"))
            self.assertEqual(resumed.weights, self.unbroken.weights)

    def test_a_copy_keeps_its_own_best(self):
        shutil.copytree(self.folder / "first", self.folder / "copy")
        self.go_on("copy", True, save_total_limit=1)
        self.assertIn("checkpoint-4", [path.name for path in (self.folder / "copy").iterdir()])

    def test_a_renamed_checkpoint_may_be_the_best_itself(self):
        renamed = shutil.move(self.checkpoint(4), str(self.folder / "last-checkpoint"))
        self.assertEqual(self.go_on("elsewhere", renamed).weights, self.unbroken.weights)

    def test_another_runs_checkpoint_of_that_name_is_not_taken(self):
        self.go_on("other", None, learning_rate=0.5, logging_steps=1)
        resumed = TinyRun(tiny_trainer(self.folder / "other", save_strategy="no"), self.checkpoint(8))
        self.assertEqual(resumed.trainer.state.best_model_checkpoint, self.checkpoint(4))
