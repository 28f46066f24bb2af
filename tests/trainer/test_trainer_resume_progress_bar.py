from contextlib import redirect_stderr
from io import StringIO

from transformers import ProgressCallback, TrainerControl, TrainerState
from transformers.testing_utils import TestCasePlus


class ResumedProgressBarTest(TestCasePlus):
    def test_only_new_steps_count_towards_the_rate(self):
        callback, state = ProgressCallback(), TrainerState(global_step=900, max_steps=1000)
        with redirect_stderr(StringIO()):
            callback.on_train_begin(None, state, TrainerControl())
            state.global_step += 1
            callback.on_step_end(None, state, TrainerControl())
            bar = callback.training_bar
            shown = bar.format_meter(**bar.format_dict | {"elapsed": 2, "rate": None, "ncols": 200})
            callback.on_train_end(None, state, TrainerControl())
        self.assertRegex(shown, r"901/1000 \[00:02<03:18, +2.00s/it")
