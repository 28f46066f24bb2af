import json
from pathlib import Path

from transformers import EarlyStoppingCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, ResumeCase


def stoppers(*patiences):
    return WORSENING | {"callbacks": [EarlyStoppingCallback(each) for each in patiences]}


def counters(states):
    return [each["attributes"]["early_stopping_patience_counter"] for each in states["EarlyStoppingCallback"]]


@require_torch
class CallbackSlotsTest(ResumeCase):
    def test_callbacks_can_be_added_and_dropped(self):
        self.first(**WORSENING)
        added = self.resume(**stoppers(20, 30))
        self.assertEqual(counters(added.trainer.state.stateful_callbacks), [4, 4])
        self.first(**stoppers(20, 30))
        saved = self.resume(**stoppers(30)).trainer.state.stateful_callbacks["EarlyStoppingCallback"]
        self.assertEqual(saved["args"]["early_stopping_patience"], 30)

    def test_two_of_a_class_are_restored_as_they_were_at_the_checkpoint(self):
        unbroken = self.first(**stoppers(20, 30)).trainer.state.stateful_callbacks
        self.assertEqual(counters(unbroken), [7, 7])
        path = Path(self.checkpoint(4), "trainer_state.json")
        for earlier_saves in (0, 2):
            state = json.loads(path.read_bytes())
            state["stateful_callbacks"]["EarlyStoppingCallback"][:0] = [
                EarlyStoppingCallback().state()
            ] * earlier_saves
            path.write_text(json.dumps(state), encoding="utf-8")
            resumed = self.resume(restore_callback_states_from_checkpoint=True, **stoppers(1, 1))
            self.assertEqual(resumed.trainer.state.stateful_callbacks, unbroken)
