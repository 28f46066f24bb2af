"""Unchanged scripts on stock and on the fork. Each difference is absent, or is one of those that the manual lists."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.fork import ordinary_scripts
from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
# They draw their rows or their noise at random, so they get other draws. See "Differences from stock" in the manual.
OTHER_DRAWS = {
    *ordinary_scripts.ROUNDS,
    "noisy_collator",
    "noisy_stream",
    "torch_seeded_per_rank",
    "own_generator_seeded_in_set_epoch",
    "same_order_on_all_ranks",
    "same_order_in_all_workers",
    "same_order_while_torch_differs",
    "second_call_of_train",
    "no_skip_with_global_generator",
}


def launch(folder, processes, *path):
    """For each script: its fresh run, then its resumed ones, each with every rank's part."""
    folder.mkdir()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *(torchrun if processes > 1 else []), ordinary_scripts.__file__, folder]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    ranks = [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(processes)]
    return {name: list(zip(*(rank[name] for rank in ranks))) for name in ordinary_scripts.SCRIPTS}


def different_rows(run):
    return len({row[0] for rank in run for batch in rank["batches"] for row in batch})


def first_epoch(run):
    return sorted(row[0] for rank in run for batch in rank["batches"][:8] for row in batch)


def find_differences(name, stock, ours):
    if name not in OTHER_DRAWS and ours[0] != stock[0]:
        yield "the fresh run is not stock's"
    if name.startswith("same_order") and any(first_epoch(run) != first_epoch(stock[0]) for run in ours):
        yield "the ranks or workers no longer split the rows"
    for index, (theirs, mine) in enumerate(zip(stock, ours)):
        is_exact = mine == ours[0]
        if different_rows(mine) < different_rows(theirs):
            yield f"run {index} repeats more rows than on stock"
        if not is_exact and name in ordinary_scripts.ROUNDS:
            yield f"run {index} is not exact"
        if not is_exact and theirs == stock[0]:
            yield f"run {index} is exact only on stock"
        if not is_exact and mine != theirs and name not in OTHER_DRAWS:
            yield f"run {index} is neither exact nor stock's"


@slow
def test_unchanged_scripts_in_one_process(tmp_path):
    compare(tmp_path, 1)


@slow
def test_unchanged_scripts_in_two_processes(tmp_path):
    compare(tmp_path, 2)


def compare(tmp_path, processes):
    stock = launch(tmp_path / "stock", processes, ROOT / ".composed" / "upstream")
    ours = launch(tmp_path / "fork", processes)
    assert [f"{name}: {each}" for name in stock for each in find_differences(name, stock[name], ours[name])] == []
