"""
Stops a run at each of its file operations in turn, by a kill or by a full disk, and gives the same command again.

    python killed_runs_helper.py SCENARIO START STOP STEP

Which of the two it is follows from a seed. It works in the current folder,
takes the operations in `range(START, STOP, STEP)`, and prints how many it took.
"""

import errno
import gc
import itertools
import json
import os
import random
import shutil
import signal
import sys
import traceback
from pathlib import Path

import torch
from matplotlib.figure import Figure

import transformers
from tests.pretraining.pretrain_helper import FLAGS, Watcher, read, weights, write_corpus
from transformers import modeling_utils, pretrain
from transformers.trainer_resume.checkpoints import find_whole_checkpoint


BASE = FLAGS | {"max_steps": 4, "cache_dir": "cache", "save_total_limit": 1}
# The run that is in the folder already, if any, and the command under test.
SCENARIOS = {
    "fresh": (None, BASE),
    "overwrite": (BASE | {"seed": 1, "max_steps": 6}, BASE | {"overwrite_output_dir": True, "streaming": True}),
    "going_back": (BASE | {"save_total_limit": 2}, {"resume_from_checkpoint": "out/checkpoint-2", "seed": 1}),
}
NOT_REACHED, FAILED = 3, 4


def arm(operation, is_kill):
    """Makes the given operation the last. One that writes a file leaves part of it."""
    left, here = itertools.count(operation, -1), os.getcwd()
    fired = []

    def is_due(path):
        return not fired and (isinstance(path, int) or os.path.abspath(path).startswith(here)) and next(left) == 0

    def stop():
        if is_kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def on_event(event, args):
        opens = event == "open" and not isinstance(args[0], int) and args[2] & os.O_CREAT
        makes = event == "os.mkdir" and not os.path.exists(args[0])
        if (opens or makes or event in ("os.remove", "os.rename", "os.rmdir")) and is_due(args[0]):
            fired.append(True)
            if opens and args[2] & os.O_TRUNC and not os.path.isdir(args[0]):
                Path(args[0]).write_bytes(b'{"')
            stop()

    def cut_short(owner, name, index):
        """These write without Python's `open`."""
        write = getattr(owner, name)

        def write_or_stop(*args, **kwargs):
            result = write(*args, **kwargs)
            if is_due(path := args[index]):
                fired.append(True)
                path = Path(path, "tokenizer.json") if os.path.isdir(path) else path
                os.truncate(path, os.path.getsize(path) // 2)
                stop()
            return result

        setattr(owner, name, write_or_stop)

    cut_short(torch, "save", 1)
    cut_short(modeling_utils, "safe_save_file", 1)
    cut_short(transformers.TokenizersBackend, "save_pretrained", 1)
    sys.addaudithook(on_event)
    return fired


def in_child(action):
    if (child := os.fork()) == 0:
        try:
            os._exit(action() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_until(flags, operation, is_kill):
    fired = arm(operation, is_kill)
    try:
        pretrain(**flags)
    except OSError:
        return FAILED
    return 0 if fired else NOT_REACHED


def run_again(flags, expected, old_weights):
    # Whatever the moment, a model that can be seen is a whole one.
    assert not Path("out/model.safetensors").exists() or weights("out") in (expected["weights"], old_weights)
    record = Path("out/run_flags.json")
    has_begun = record.exists() and read(record)["command"] == expected["command"]
    saved = has_begun and not read(record)["pending"] and find_whole_checkpoint("out")
    # A finished run is trained anew if the command says to overwrite.
    is_anew = has_begun and read(record)["stage"] == "finished" and flags.get("overwrite_output_dir")
    run = pretrain(**flags, callbacks=[watcher := Watcher()])
    assert Path(run.output_dir).name == "out" and weights("out") == expected["weights"]
    assert not saved or is_anew or watcher.steps == list(range(int(saved[-1]) + 1, 5)), (saved, watcher.steps)
    for name in ("train_loss", "eval_loss"):
        assert abs(read("out/all_results.json")[name] - expected["metrics"][name]) < 1e-5, name
    assert read(record)["stage"] == "finished" and {*os.listdir("out")} >= expected["files"] - {"checkpoint-2"}
    assert "_earlier" not in expected["files"] or old_weights in map(
        Path.read_bytes, Path().glob("out/_earlier/*/model*")
    )


def main(scenario, start, stop, step):
    # Each takes longer than the rest of a run.
    gc.collect = lambda: 0
    Figure.savefig = lambda _, path, **__: Path(path).write_bytes(b"plot")
    earlier, flags = SCENARIOS[scenario]
    top = Path.cwd()
    (top / "start").mkdir()
    os.chdir(top / "start")
    write_corpus()
    old_weights = weights(pretrain(**earlier).output_dir) if earlier else None

    def reset():
        os.chdir(top)
        shutil.rmtree("trial", ignore_errors=True)
        os.chdir(shutil.copytree("start", "trial"))

    reset()
    run = pretrain(**flags)
    expected = {"weights": weights("out"), "metrics": run.metrics, "files": {*os.listdir("out")}}
    expected["command"] = read("out/run_flags.json")["command"]
    gc.freeze()  # Or a collection in a child copies all the pages.
    for taken, operation in enumerate(range(int(start), int(stop), int(step))):
        is_kill = random.Random(operation).random() < 0.5
        reset()
        status = in_child(lambda: run_until(flags, operation, is_kill))  # noqa: B023
        if status == NOT_REACHED:
            return taken
        # A library may swallow the error of a write that it can do without.
        assert status in ([-signal.SIGKILL] if is_kill else [0, FAILED]), (operation, is_kill, status)
        assert in_child(lambda: run_again(flags, expected, old_weights)) == 0, (operation, is_kill)
    return taken + 1


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
