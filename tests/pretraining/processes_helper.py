"""Runs of `pretrain` on several gloo ranks, each of which can be signalled at a step."""

import os
import signal
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from tests.pretraining.families_helper import FAMILIES
from tests.pretraining.pretrain_helper import FLAGS, PretrainCase, save_no_plot
from tests.trainer.ranks_helper import on_ranks
from transformers import TrainerCallback, pretrain


# Without dropout. A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly 0.
PORTABLE = FLAGS | {"total_batch_size": 8, "cache_dir": "cache", "adam_epsilon": 1e-4, "report_to": "none"}
PORTABLE["config_overrides"] = FLAGS["config_overrides"].replace("dropout_rate=0.1", "dropout_rate=0.0")


def without_dropout(family):
    flags = dict(FAMILIES[family])
    own = dict.fromkeys(("bart", "mbart"), ["dropout"]) | dict.fromkeys(("modernbert", "llama"), [])
    own |= dict.fromkeys(("bert", "roberta", "big_bird"), ["hidden_dropout_prob", "attention_probs_dropout_prob"])
    names = (own | {"gpt2": ["resid_pdrop", "embd_pdrop", "attn_pdrop"]}).get(family, ["dropout_rate"])
    names += ["router_jitter_noise"] if "switch" in family else []
    flags["config_overrides"] = flags["config_overrides"].replace(",dropout_rate=0.1", "")
    flags["config_overrides"] += "".join(f",{name}=0.0" for name in names)
    return flags


class SignalsLastRank(TrainerCallback):
    """Notes the steps. During `step`, the last rank gets the signal or, as torchrun passes on Ctrl-C, all do."""

    def __init__(self, step=None, number=signal.SIGTERM):
        self.step, self.number, self.steps = step, number, []

    def on_step_begin(self, args, state, control, **kwargs):
        self.steps.append(state.global_step + 1)
        is_meant = args.process_index == args.world_size - 1 or self.number == signal.SIGINT
        if self.steps[-1] == self.step and is_meant:
            signal.raise_signal(self.number)


def run_each(commands, node_folders=()):
    """The steps that each command trained, and its exit status. A command may have a `signal_at` and a `signal`."""
    if node_folders:
        os.chdir(node_folders[int(os.environ["RANK"]) // int(os.environ["LOCAL_WORLD_SIZE"])])
    results = []
    # A test that runs in the background would ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for flags in map(dict, commands):
        watcher = SignalsLastRank(flags.pop("signal_at", None), flags.pop("signal", signal.SIGTERM))
        with (
            patch("gc.collect"),
            # So that a tiny causal model's loss is chunked too.
            patch("transformers.pretraining.model.short_head._MOST_KEPT_LOGITS", 0),
            # Some CPUs would orthogonalize in bfloat16, which rounds far more.
            patch("transformers.optimization_muon._working_dtype", lambda _: torch.float32),
            patch("matplotlib.figure.Figure.savefig", save_no_plot),
        ):
            try:
                pretrain(**flags, callbacks=[watcher])
                results.append((watcher.steps, 0))
            except SystemExit as stop:
                results.append((watcher.steps, stop.code))
            except KeyboardInterrupt:
                results.append((watcher.steps, 130))
    return results


class ProcessesCase(PretrainCase):
    def on(self, processes, *commands, node_folders=(), per_node=None):
        """Runs each of `commands`, which change `PORTABLE`. All ranks must have the same results."""
        commands = [PORTABLE | flags for flags in commands]
        if processes == 1:
            return run_each(commands)
        results = on_ranks(processes, run_each, commands, node_folders, per_node=per_node)
        self.assertEqual(results, results[:1] * processes)
        return results[0]

    def assert_same_model(self, folder, expected, tolerance=1e-4):
        found = [load_file(f"{each}/model.safetensors") for each in (folder, expected)]
        torch.testing.assert_close(*found, rtol=0, atol=tolerance, msg=lambda text: f"{folder}: {text}")
