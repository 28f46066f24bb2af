import json
from collections import Counter, deque
from pathlib import Path

from parameterized import parameterized

from transformers import (
    EarlyStoppingCallback,
    HfArgumentParser,
    TrainerCallback,
    TrainingArguments,
    is_torch_available,
)
from transformers.testing_utils import require_torch
from transformers.trainer_callback import ExportableState


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, RecordedResumeCase


class Counts(TrainerCallback, ExportableState):
    def __init__(self, size=1):
        self.size, self.count = size, 0

    def on_step_end(self, *args, **kwargs):
        self.count += self.size

    def state(self):
        return {"args": {"size": self.size}, "attributes": {"count": self.count}}


class StartsInHook(Counts):
    def on_train_begin(self, *args, **kwargs):
        self.count = 0


class CountsEachEpoch(Counts):
    def on_epoch_begin(self, *args, **kwargs):
        self.count = 0 if self.count > 5 else self.count + 100


class RestoresItself(Counts):
    def on_train_begin(self, args, state, control, **kwargs):
        self.count += state.global_step


class CountsInArgs(Counts):
    def __init__(self, count=0):
        self.size, self.count = 1, count

    def state(self):
        return {"args": {"count": self.count}, "attributes": {}}


class Collects(TrainerCallback, ExportableState):
    def __init__(self):
        self.by_step, self.window, self.seen, self.odd, self.last = {}, deque(maxlen=5), set(), Counter(), None

    def on_step_end(self, args, state, control, **kwargs):
        step = state.global_step
        self.by_step[step], self.last = (step, float("inf")), (self.last, step)
        self.window.append(step)
        self.seen.add(step)
        self.odd[str(step % 2 == 1)] += 1

    def state(self):
        converted = {"window": list(self.window), "seen": sorted(self.seen), "odd": dict(self.odd)}
        return {"args": {}, "attributes": vars(self) | converted}


class Converts(Counts):
    def __init__(self):
        self.count = 0j

    def on_step_end(self, *args, **kwargs):
        self.count += 1j

    def state(self):
        return {"args": {}, "attributes": {"count": [self.count.real, self.count.imag]}}


class Rebuilds(Converts):
    @classmethod
    def from_state(cls, state):
        rebuilt = cls()
        rebuilt.count = complex(*state["attributes"]["count"])
        return rebuilt


@require_torch
class ResumeCallbacksTest(RecordedResumeCase):
    def after_resume(self, before, after, **options):
        self.first(callbacks=before, **{name: value for name, value in options.items() if name != "older"})
        return self.resume(callbacks=after, **options)

    @parameterized.expand([(False,), (True,)])
    def test_early_stopping_comes_at_the_same_step_or_by_a_new_patience(self, older):
        self.assertEqual(self.first(callbacks=[EarlyStoppingCallback(5)], **WORSENING).steps[-1], 6)
        self.assertEqual(self.resume(older=older, callbacks=[EarlyStoppingCallback(5)], **WORSENING).steps, [5, 6])
        resumed = self.resume(callbacks=[EarlyStoppingCallback(6)], **WORSENING)
        self.assertEqual((resumed.steps, len(resumed.naming("early_stopping_patience", 5, 6))), ([5, 6, 7], 1))

    @parameterized.expand(
        [(Counts,), (StartsInHook,), (CountsEachEpoch,), (RestoresItself,), (CountsInArgs,), (Collects,), (Rebuilds,)]
    )
    def test_the_users_object_ends_as_in_the_unbroken_run(self, kind):
        unbroken, resumed = kind(), kind()
        self.assertEqual(self.after_resume([unbroken], [resumed]).naming(kind.__name__), [])
        self.assertEqual(repr(vars(resumed)), repr(vars(unbroken)))

    def test_an_argument_under_another_name_wins_too(self):
        class Renames(Counts):
            def __init__(self, stride):
                super().__init__(stride)

            def state(self):
                return {"args": {}, "attributes": vars(self).copy()}

        self.after_resume([Renames(1)], [callback := Renames(10)])
        self.assertEqual(vars(callback), {"size": 10, "count": 44})

    def test_an_object_that_has_been_used_goes_back_to_the_checkpoint(self):
        callback = Counts()
        self.assertEqual((self.after_resume([callback], [callback]).naming("Counts"), callback.count), ([], 8))

    def test_a_script_may_restore_the_state_before_it_trains(self):
        callback = Counts()
        callback.count = 4
        self.assertEqual((self.after_resume([Counts()], [callback]).naming("Counts"), callback.count), ([], 8))

    def test_what_cannot_be_put_back_is_left_and_named(self):
        resumed = self.after_resume([Converts()], [callback := Converts()])
        self.assertEqual((callback.count, len(resumed.naming("Converts", "count"))), (4j, 1))
        resumed = self.after_resume([Collects()], [callback := Collects()], older=True)
        self.assertEqual((list(callback.by_step), len(resumed.naming("Collects", "by_step"))), ([5, 6, 7, 8], 1))

    @parameterized.expand(
        [
            ("same", [1, 10], [1, 10], [8, 80]),
            ("swapped", [1, 10], [10, 1], [80, 8]),
            ("dropped", [1, 10], [10], [80]),
            ("added", [10], [1, 10], [4, 80]),
            ("changed", [1, 10], [1, 100], [8, 440]),
        ]
    )
    def test_several_of_one_class(self, _, before, after, counts):
        for older in (False, True):
            self.first(callbacks=map(Counts, before))
            if older and len(before) > 1:
                path = Path(self.checkpoint(4), "trainer_state.json")
                state = json.loads(path.read_bytes())
                state["stateful_callbacks"]["Counts"][:0] = [Counts(size).state() for size in before]
                path.write_text(json.dumps(state), encoding="utf-8")
            callbacks = list(map(Counts, after))
            held = self.resume(older=older, callbacks=callbacks).trainer.callback_handler.callbacks
            self.assertEqual(([each.count for each in callbacks], held[1:]), (counts, callbacks))

    @parameterized.expand(
        [
            ([], 44),
            (["--restore_callback_states_from_checkpoint"], 8),
            (["--restore_callback_states_from_checkpoint=false"], 40),
        ]
    )
    def test_the_flag(self, flags, count):
        [args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(["--use_cpu=true", *flags])
        flag = {"restore_callback_states_from_checkpoint": args.restore_callback_states_from_checkpoint}
        held = self.after_resume([Counts(1)], [Counts(10)], **flag).trainer.callback_handler.callbacks
        self.assertEqual([each.count for each in held if isinstance(each, Counts)], [count])
