"""Weights cross between stock and the fork, and between two processes. As a script, this is what each of those runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.trainer.test_trainer_beside_adapters import unfrozen
from tests.trainer.weights_helper import adapted, assert_same, lora, recording_trainer, tiny, warnings_said, weights
from transformers import MixtralForCausalLM
from transformers.testing_utils import get_torch_dist_unique_port, slow


BUILDERS = {
    "vit": lambda seed: tiny("vit", seed),
    "mixtral": lambda seed: tiny("mixtral", seed),
    "t5": lambda seed: tiny("t5", seed),
    "adapters": lambda seed: adapted(seed, {"default": lora(), "mine": lora()}),
}


def assert_resumes(build, run, unbroken):
    trainer = recording_trainer(build(1), f"{run}-again", save_strategy="no")
    with warnings_said() as said:
        trainer.train(f"{run}/checkpoint-1")
    assert_same(trainer.at[1], unbroken[1])
    return trainer.at, said


def on_stock(folder):
    for name, build in BUILDERS.items():
        trainer = recording_trainer(build(0), f"{folder}/{name}")
        trainer.train()
        torch.save(trainer.at, f"{folder}/{name}.pt")
    trainer = recording_trainer(unfrozen(1), f"{folder}/again")
    trainer.train(f"{folder}/ours/checkpoint-1")
    torch.save(trainer.at, f"{folder}/ours.pt")


def in_each_process(folder):
    # Stock runs this file too, and cannot import that one.
    from tests.fork.test_weights_of_last_step import DamagesTheBest

    for name, build in (BUILDERS | {"unfrozen": unfrozen}).items():
        trainer = recording_trainer(build(0), f"{folder}/{name}", best=True)
        trainer.train()
        assert_same(weights(trainer.model), trainer.at[1])
        resumed, said = assert_resumes(build, f"{folder}/{name}", trainer.at)
        assert_same(resumed[2], trainer.at[2])
        assert not said, said

    trainer = recording_trainer(tiny("mixtral"), f"{folder}/damaged", best=True, save_strategy="best")
    trainer.add_callback(DamagesTheBest("absent"))
    with pytest.raises(ValueError, match="lm_head.weight"):
        trainer.train()
    # No process gets here before the weights are on the disk.
    assert_same(weights(MixtralForCausalLM.from_pretrained(f"{folder}/damaged/last-weights")), trainer.at[2])
    assert_same(weights(trainer.model), trainer.at[2])
    torch.distributed.destroy_process_group()


@slow
def test_checkpoints_cross_in_both_directions(tmp_path, run_stock):
    ours = recording_trainer(unfrozen(0), tmp_path / "ours")
    ours.train()
    run_stock(Path(__file__), "on_stock", tmp_path)
    for name, build in BUILDERS.items():
        assert_resumes(build, tmp_path / name, torch.load(tmp_path / f"{name}.pt"))
    theirs = torch.load(tmp_path / "ours.pt")[1]
    assert_same(*({name: each[name] for name in each if "lora_" in name} for each in (theirs, ours.at[1])))


@slow
def test_two_processes(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={get_torch_dist_unique_port()}"]
    command = [sys.executable, *launch, "-m", "tests.fork.test_weights_and_stock", "in_each_process", str(tmp_path)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
