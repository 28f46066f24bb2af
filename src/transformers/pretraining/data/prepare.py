"""Takes a run's text from its corpus to a tokenizer, an objective and rows of token ids."""

import json
import math
import shutil
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...configuration_utils import PreTrainedConfig
from ...data.corpus.mixing import describe_shares, estimate_tokens
from ...data.corpus.packing import PackedCorpus
from ...data.corpus.sources import is_stream
from ...data.corpus.tokenizing import DocumentEncoder
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..console import say, warn
from ..folder.migrations import stored_sentinels
from ..folder.names import WORK_NAME
from ..job import Job
from ..model.positions import check_positions, most_positions
from ..model.token_ids import vocabulary_size
from ..objectives.bart import BartDenoising
from ..objectives.base import Objective
from ..objectives.catalog import build_objective, prefix_tokens
from ..objectives.languages import language_codes
from ..settings.digests import digest
from ..settings.plan import Settings
from .lane_packer import LanePacker
from .lanes import LaneRows
from .run_corpus import RunCorpus, TransformingPacker
from .tokenizer import given_tokenizer, stand_in_tokenizer
from .tokenizer_check import check_fit
from .tokenizer_training import run_tokenizer
from .trainer_order import TrainerOrderPacker


_SHARED_AMONG_NODES = ("tokenizer-", "validation-", "trained-")


@dataclass(frozen=True)
class PreparedText:
    """
    The corpus of this `name`, as `rows`. A split that is not needed is `None`. See `TrainedText` for `trained_lists`,
    and `RunRecord` for `lost_text`. A stream that is to be timed has an estimate of its `streamed_tokens`, if it is local.
    """

    name: str
    tokenizer: PreTrainedTokenizerBase
    objective: Objective
    rows: PackedCorpus
    trained_lists: list[str]
    lost_text: dict[str, list[float]]
    streamed_tokens: float = 0


def prepare_text(job: Job, settings: Settings, config: PreTrainedConfig, run: RunCorpus | None = None) -> PreparedText:
    """Checks all that can be checked quickly, and only then turns to the corpus."""
    tokenizer = given_tokenizer(job, settings)
    run = run or RunCorpus(job, settings, tokenizer)
    if tokenizer is None and (stand_in := stand_in_tokenizer(settings)):
        _objective(run, stand_in, config)

    # Each finds what those before it have made. A node may have a cache of its own.
    processes, is_leader = job.processes, job.replicas.is_leader
    share = partial(
        job.replicas.copy_across, job.folder.work, lambda name: name.parts[0].startswith(_SHARED_AMONG_NODES)
    )
    share()
    for is_its_turn in (processes.rank == 0, processes.rank > 0 and is_leader, not is_leader):
        with processes.failing_together():
            if is_its_turn:
                text = _prepare(run, tokenizer, config)
        share()
    _describe(text, settings, processes.size)
    return replace(text, lost_text=processes.first(lambda: text.lost_text))


def _has_several_codes(settings: Settings) -> bool:
    return len(settings.model.src_lang or ()) > 1


def _objective(run: RunCorpus, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Objective:
    flags, sentinels = run.settings.objective, stored_sentinels(run.settings.values, tokenizer)
    objective = build_objective(asdict(flags), run.job.code("objective"), tokenizer, sentinels)
    if isinstance(objective, BartDenoising):
        objective.reads_codes = _has_several_codes(run.settings)
    check_positions(config, flags.max_seq_length, objective.lengths(flags.max_seq_length)[1])
    return objective


def _prepare(run: RunCorpus, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> PreparedText:
    job, settings = run.job, run.settings
    tokenizer = run_tokenizer(run, tokenizer, vocabulary_size(config))
    objective, most = _objective(run, tokenizer, config), most_positions(config)
    if not config.is_encoder_decoder and job.inputs.tokenizer is None and most < tokenizer.model_max_length:
        # So that `truncation=True` cuts a text to what the model can take.
        tokenizer.model_max_length = most
    lost = check_fit(run, tokenizer) if run.is_new and job.processes.rank == 0 else job.start.record.lost_text
    packer_class = LanePacker if settings.run.data_order == "portable" else TrainerOrderPacker
    prefixes = () if settings.values.get("prefixes_are_tokens") else prefix_tokens(asdict(settings.objective))
    encoder = DocumentEncoder(tokenizer, as_text=[*prefixes, *language_codes(tokenizer)])
    codes: Any = tokenizer.convert_tokens_to_ids(settings.model.src_lang or []) if _has_several_codes(settings) else []
    packer = packer_class(run, encoder, objective.lengths(settings.objective.max_seq_length)[0], codes)
    train = packer.train() if job.start.trains else None
    is_kept = settings.training.do_train and is_stream(run.splits.validation)
    validation = _kept_validation(packer, tokenizer) if is_kept else packer.validation()
    rows = packer.result(train, validation, packer.test() if settings.training.do_predict else None)
    streamed = [each for each in run.splits.sources("train") if each.blocks and is_stream(each.texts)]
    tokens = sum(estimate_tokens(each, packer.count_tokens) for each in streamed if settings.needs_timing)
    return PreparedText(run.splits.name, tokenizer, objective, rows, run.trained.names, lost, tokens)


def _kept_validation(packer: TransformingPacker, tokenizer: PreTrainedTokenizerBase) -> list[np.ndarray]:
    """A stream's validation rows take long to find, so they are kept in the run's folder."""
    run = packer.run

    def write(folder: Path) -> None:
        # A run that branches off another has the same rows.
        other = Path(run.job.start.checkpoint or folder).with_name(WORK_NAME) / folder.name
        if other.exists():
            shutil.copytree(other, folder, dirs_exist_ok=True)
            return
        np.save(folder / "rows.npy", np.stack([row["input_ids"] for row in packer.validation()]))
        (folder / "sources.json").write_text(json.dumps(packer.validation_rows), encoding="utf-8")

    key = digest(
        run.key, packer.length, sorted(tokenizer.get_vocab().items()), sorted(run.trained.lists), packer.codes
    )
    folder = run.job.folder.prepared(f"validation-{key}", write, lasts=True)
    packer.validation_rows = json.loads((folder / "sources.json").read_bytes())
    return list(np.load(folder / "rows.npy"))


def _describe(text: PreparedText, settings: Settings, processes: int) -> None:
    rows, objective = text.rows, text.objective
    say(rows.summary())
    if isinstance(rows.train, LaneRows):
        _describe_lanes(settings, processes)
    say(f"The objective is {objective.name}. {objective.summary(settings.objective.max_seq_length)}")


def describe_sources(text: PreparedText, settings: Settings) -> None:
    """It needs the number of steps."""
    if (rows := text.rows).shares:
        table, warnings = describe_shares(rows.shares, settings.rows_to_train(rows.train) * rows.length)
        say(table)
        for warning in warnings:
            warn(warning)


def _describe_lanes(settings: Settings, processes: int) -> None:
    lanes, workers = settings.lanes, settings.given.get("dataloader_num_workers", 0)
    say(f"  train: streamed in {lanes:,} lanes")
    if (readers := processes // math.gcd(lanes, processes)) > 1:
        warn(
            f"{processes} processes do not divide {lanes} lanes, so each lane is tokenized by {readers} of them. The "
            f"rows are the same. A new run can avoid that with --stream_lanes {math.lcm(lanes, processes)}."
        )
    if workers > (own := lanes * readers // processes):
        warn(f"A process reads {own} of the lanes, so it starts that many workers and not {workers}.")
