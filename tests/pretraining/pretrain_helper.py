"""A run that takes a fraction of a second, in a folder of the test's own."""

import contextlib
import functools
import io
import json
import random
import sys
from pathlib import Path
from unittest.mock import patch

import transformers
from transformers import ByT5Tokenizer, TrainerCallback
from transformers.testing_utils import TestCasePlus


SIZES = {"vocab_size": 150, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.1}
MODEL = {"config_overrides": ",".join(f"{name}={value}" for name, value in SIZES.items())}
WIDE = {"config_overrides": MODEL["config_overrides"] + ",d_model=64,d_kv=32,d_ff=64"}
SHORT = {
    "max_seq_length": 32,
    "per_device_train_batch_size": 4,
    "max_steps": 6,
    "save_steps": 2,
    "max_eval_samples": 4,
    "use_cpu": True,
    "disable_tqdm": True,
    "output_dir": "out",
}
FLAGS = {**MODEL, **SHORT, "train_file": "corpus.txt"}


def make_texts(count=150, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 5))) for _ in range(60)]
    return [" ".join(rng.choices(words, k=12)) for _ in range(count)]


def write_corpus(path="corpus.txt", **options):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(make_texts(**options)), encoding="utf-8")


def read(path):
    return json.loads(Path(path).read_bytes())


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def snapshot(folder):
    """Every file but the lock, with its content and its time."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(folder).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@contextlib.contextmanager
def capture_printed():
    """Under `log_cli`, pytest puts its own `sys.stdout` back after each warning, so a redirection would not last."""
    printed = io.StringIO()
    with (
        patch("builtins.print", functools.partial(print, file=printed)),
        patch("transformers.pretraining.console.sys", stdout=printed),
        contextlib.redirect_stdout(printed),
    ):
        yield printed


class Killed(BaseException):
    pass


class Watcher(TrainerCallback):
    """Notes the steps that are trained and their rates, and ends the run as a kill would before step `kill_at`."""

    def __init__(self, kill_at=None):
        self.kill_at, self.steps, self.rates = kill_at, [], []

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.kill_at:
            raise Killed
        self.steps.append(state.global_step + 1)
        self.args, self.group = args, kwargs["optimizer"].param_groups[0]
        self.rates.append(self.group["lr"])


class StepSeen(TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        fast = model.fast_training
        self.step = "ordinary" if fast is None else "compiled" if fast.compile else "fast"


def forget_packages(*packages):
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def save_no_plot(figure, target, **options):
    if not isinstance(target, io.BytesIO):
        Path(target).write_bytes(b"")


class PretrainCase(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir()).resolve()
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(patch("datasets.config.HF_DATASETS_CACHE", self.folder / ".cache"))
        self.enterContext(patch("huggingface_hub.constants.HF_HOME", self.folder / ".home"))
        self.enterContext(patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(self.folder / ".modules")))
        self.addCleanup(forget_packages, "transformers_modules")
        # Trainer collects garbage before it starts, and a plot is drawn at the end. Each takes longer than these runs.
        self.enterContext(patch("gc.collect"))
        self.enterContext(patch("matplotlib.figure.Figure.savefig", save_no_plot))
        self.enterContext(patch.object(sys, "path", list(sys.path)))
        self.printed = self.enterContext(capture_printed())
        write_corpus()
        ByT5Tokenizer().save_pretrained("bytes")

    def write_module(self, name, code):
        Path(f"{name}.py").write_text(code, encoding="utf-8")
        sys.modules.pop(name, None)
        self.addCleanup(sys.modules.pop, name, None)
        self.enterContext(patch.object(sys, "dont_write_bytecode", True))

    def call(self, *args, kill_at=None, callbacks=(), **flags):
        """`pretrain` with just these arguments. `self.steps` then lists the steps that it trained."""
        self.watcher = Watcher(kill_at)
        self.steps = self.watcher.steps
        with self.assertRaises(Killed) if kill_at else contextlib.nullcontext():
            return transformers.pretrain(*args, callbacks=[self.watcher, *callbacks], **flags)

    def train(self, **changes):
        return self.call(**FLAGS | changes)

    def assert_refused(self, message, call, **flags):
        """The call fails, and leaves every file as it was."""
        before = snapshot(".")
        with self.assertRaisesRegex((OSError, TypeError, ValueError), message):
            call(**flags)
        after = snapshot(".")
        self.assertEqual({name: after.get(name) for name in before}, before)
