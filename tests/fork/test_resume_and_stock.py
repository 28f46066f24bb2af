"""Fresh runs equal stock's, and checkpoints go both ways. As a script, this is stock's side."""

import json
import sys
from pathlib import Path

import pytest

from tests.trainer import killed_saves_helper
from tests.trainer.resume_helper import Rows, StatefulStream, checkpoint, train, warnings_logged
from tests.trainer.resume_streams_helper import add_one, generated, tabled


PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
STRATEGIES = ["random", "sequential", "group_by_length", "batch_rebalance"]
CASES = {
    **{name: (lambda: Rows(ragged=True), {"train_sampling_strategy": name}) for name in STRATEGIES},
    "unseedable": (Rows, {"accelerator_config": {"use_seedable_sampler": False}}),
    "persistent": (lambda: Rows(ragged=True), {"train_sampling_strategy": "group_by_length", **PERSISTENT}),
    # Whole batches, since stock gives a short one a full weight.
    "stateful": (lambda: StatefulStream(24), {"gradient_accumulation_steps": 3}),
    "stream": (lambda: tabled(3, 7).shuffle(seed=0, buffer_size=8), {}),
    "stream_in_workers": (lambda: generated(4, 6).map(add_one).shuffle(seed=0, buffer_size=8), PERSISTENT),
}


def run(folder, case, **more):
    make, args = CASES[case]
    return train(folder, make(), max_steps=18, save_steps=6, **args, **more)


@pytest.fixture(scope="module")
def runs(run_stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    ours = {case: run(folder / "fork" / case, case).weights for case in CASES}
    run_stock(Path(__file__), folder)
    return folder, ours, json.loads((folder / "stock.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_fresh_run_ends_on_stocks_weights(runs, case):
    _, ours, stock = runs
    assert ours[case] == stock["fresh"][case]


@pytest.mark.parametrize("case", ["random", "stream"])
def test_stock_resumes_our_checkpoint(runs, case):
    _, ours, stock = runs
    assert stock["resumed"][case] == ours[case]


@pytest.mark.parametrize(
    "case, step, message",
    [
        ("random", 12, "taken from the step count, because the checkpoint has no data_state_0.json"),
        ("stream", 6, "Replaying 6 batches"),
        # In a later epoch, where stock itself resumes on the wrong rows.
        ("stream", 12, "Replaying 5 batches"),
        ("stream_in_workers", 12, "Replaying 4 batches"),
    ],
)
def test_we_resume_stocks_checkpoint(runs, tmp_path, case, step, message):
    folder, _, stock = runs
    with warnings_logged() as said:
        resumed = run(tmp_path, case, resume=checkpoint(folder / "stock" / case, step))
    assert len(said) == 1 and message in said[0]
    assert resumed.weights == stock["fresh"][case]
    assert resumed.batches == stock["batches"][case][step:]


def test_we_resume_after_stock_is_killed_in_a_save(run_stock, tmp_path):
    run_stock(killed_saves_helper.__file__, tmp_path / "kills")
    expected = killed_saves_helper.weights_after(killed_saves_helper.make_trainer(tmp_path / "unbroken"))
    folders = list((tmp_path / "kills").iterdir())
    assert len(folders) > 10
    for folder in folders:
        assert killed_saves_helper.weights_after(killed_saves_helper.make_trainer(folder), True) == expected


if __name__ == "__main__":
    root = Path(sys.argv[1])
    fresh = {case: run(root / "stock" / case, case) for case in CASES}
    resumed = {
        case: run(root / "resumed", case, resume=checkpoint(root / "fork" / case, 6)).weights
        for case in ("random", "stream")
    }
    report = {
        name: {case: getattr(each, field) for case, each in fresh.items()}
        for name, field in [("fresh", "weights"), ("batches", "batches")]
    }
    (root / "stock.json").write_text(json.dumps({**report, "resumed": resumed}))
