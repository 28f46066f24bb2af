"""One training for each learning rate and seed. Each is kept in the run's folder, so none is done twice."""

import json
import math
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..data.data_collator import DataCollatorWithPadding
from ..pretraining.console import say
from ..pretraining.distributed.group import Processes
from ..pretraining.families import family_of_config
from ..pretraining.folder.names import TRIAL_PREFIX, checkpoint_step
from ..pretraining.folder.record import RunRecord
from ..pretraining.folder.run_folder import RunFolder
from ..pretraining.model.build import load_weights
from ..pretraining.report.log_lines import Bars
from ..pretraining.report.trackers import tracked
from ..pretraining.settings.digests import digest
from ..pretraining.settings.flags import Flags, part_of
from ..pretraining.settings.schedule import steps_per_log
from ..pretraining.training.callbacks import non_finite_guard
from ..pretraining.training.parameter_groups import decay_position_biases, raise_least_scales, speed_up_embeddings
from ..trainer import DEFAULT_PROGRESS_CALLBACK
from ..trainer_callback import PrinterCallback, TrainerCallback
from ..trainer_non_finite import NonFiniteLossError
from ..trainer_resume.checkpoints import find_whole_checkpoint
from ..trainer_utils import set_seed
from ..training_args_seq2seq import Seq2SeqTrainingArguments
from ..utils.durable_files import sync, write_durably
from .recipe import training_order
from .tasks.base import Task


@dataclass(frozen=True)
class Trial:
    """The `score`, the `loss` and the `predictions` are on the validation rows. One that diverged has none."""

    rate: float
    seed: int
    seconds: float
    score: float = -math.inf
    loss: float = math.inf
    predictions: list[str] = field(default_factory=list)

    @property
    def merit(self) -> tuple[float, float]:
        """The loss decides between equal scores, as when no answer is exactly right yet."""
        return self.score, -self.loss

    def __str__(self) -> str:
        result = f"validation score {self.score:.1f}, loss {self.loss:.3f}" if self.predictions else "diverged"
        return f"Learning rate {self.rate:g}, seed {self.seed}: {result}"


@dataclass
class Trials:
    """
    Attributes:
        folder, record: Those of the run.
        new_model (`Callable`): Gives the model to start from.
        done (`dict`): Those that have been asked for, by their rate and seed.
    """

    folder: RunFolder
    record: RunRecord
    plan: Flags
    task: Task
    new_model: Callable[[], Any]
    processes: Processes
    callbacks: list[TrainerCallback]
    done: dict[tuple[float, int], Trial] = field(default_factory=dict)

    def _folder(self, rate: float, seed: int) -> Path:
        """Its name changes with all that the trial depends on."""
        inputs = digest(sorted(self.record.flags.items()), sorted(self.record.contents.items()))
        return self.folder.work / f"{TRIAL_PREFIX}{inputs}-{rate:g}-{seed}"

    def _kept(self, path: Path, compute: Callable[[], Any]) -> Any:
        if (text := self.processes.first(lambda: path.read_bytes() if path.is_file() else None)) is None:
            text = json.dumps(compute()).encode()
            self.processes.first(lambda: write_durably(path, text))
        return json.loads(text)

    def train(self, rate: float, seed: int) -> Trial:
        if (rate, seed) not in self.done:
            path = self._folder(rate, seed) / "validation.json"
            self.done[rate, seed] = Trial(**self._kept(path, lambda: asdict(self._train(rate, seed))))
            say(str(self.done[rate, seed]))
            self.processes.first(self._tidy)
        return self.done[rate, seed]

    def test(self, trial: Trial) -> list[str]:
        """Its predictions for the test rows."""

        def predict() -> list[str]:
            trainer = self._trainer(self.model_of(trial), trial.rate, trial.seed, report_to="none")
            trainer.data_collator = DataCollatorWithPadding(self.task.tokenizer)
            return self._predict(trainer, "test")[0]

        return self._kept(self._folder(trial.rate, trial.seed) / "test.json", predict)

    def model_of(self, trial: Trial) -> Any:
        if not any((folder := self._folder(trial.rate, trial.seed) / "model").glob("*.safetensors")):
            raise ValueError(f"{folder} has lost its weights. Delete {folder.parent}, and run the command again.")
        load_weights(model := self.new_model(), folder)
        return model.eval()

    def _tidy(self) -> None:
        """Only the best model of each seed is needed."""
        for trial in self.done.values():
            is_beaten = any(other.seed == trial.seed and other.merit > trial.merit for other in self.done.values())
            for path in self._folder(trial.rate, trial.seed).glob("*/"):
                if path.is_dir() and (is_beaten or path.name != "model"):
                    shutil.rmtree(path)

    def _trainer(self, model: Any, rate: float, seed: int, **own: Any) -> Any:
        own |= {"output_dir": str(self._folder(rate, seed)), "learning_rate": rate, "seed": seed}
        if self.record.tracked_as and "logging_steps" not in self.plan:
            own["logging_steps"] = steps_per_log(self.plan["max_steps"])
        # A `forward` of one's own need not name its arguments.
        fixed = {"remove_unused_columns": False, "label_names": ["labels"]}
        own |= {"train_sampling_strategy": "sequential", "predict_with_generate": not self.task.classifies}
        examples = self.task.examples["train"]
        lengths = list(map(self.task.size, examples))
        order = training_order(lengths, self.plan["max_steps"], self.plan["total_batch_size"], seed)
        args = part_of(deepcopy(self.plan) | own | fixed, Seq2SeqTrainingArguments)
        trainer = self.task.trainer_class(
            model,
            args,
            self.task.collator(model),
            [examples[index] for index in order],
            processing_class=self.task.tokenizer,
            callbacks=[non_finite_guard(args), *self.callbacks],
        )
        if not self.plan.keys() & {"logging_steps", "logging_strategy", "logging_first_step"}:
            trainer.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
            if not args.disable_tqdm:
                trainer.add_callback(Bars())
        return trainer

    def _tracked(self, trainer: Any, step: int) -> AbstractContextManager[None]:
        """For a tracker, each trial is a run."""
        args, call = trainer.args, digest(self.record.tracked_as)
        own = f"{call[:4]}-rate-{args.learning_rate:g}-seed-{args.seed}"
        args.run_name = f"{args.run_name or self.folder.path.name}-{own}"
        names = {"tensorboard": own, "wandb": digest(call, own), "trackio": args.run_name}
        flags = self.record.plan | {"learning_rate": args.learning_rate, "seed": args.seed}
        return tracked(trainer, replace(self.record, plan=flags, tracked_as=names), self.folder.path, step, self.plan)

    def _train(self, rate: float, seed: int) -> Trial:
        folder, start = self._folder(rate, seed), time.monotonic()
        set_seed(seed)
        trainer = self._trainer(model := self.new_model(), rate, seed)
        # Before a checkpoint's weights are loaded, so that a resume finds the same groups.
        raise_least_scales(optimizer := trainer.create_optimizer(), model, family_of_config(model.config))
        decay_position_biases(optimizer, model, self.plan["weight_decay"])
        if self.task.classifies:
            speed_up_embeddings(optimizer, model)
        checkpoint = self.processes.first(lambda: find_whole_checkpoint(folder))
        with self._tracked(trainer, checkpoint_step(Path(checkpoint or "").name) or 0):
            try:
                trainer.train(resume_from_checkpoint=checkpoint)
            except NonFiniteLossError:
                return Trial(rate, seed, time.monotonic() - start)
            if self.processes.rank == 0:
                model.save_pretrained(folder / "model")
                sync(*(folder / "model").glob("*.*"))
            predictions, loss = self._predict(trainer, "validation")
            score = self.task.metric(predictions, self.task.targets("validation"))
            trainer.log({"eval_score": score, "eval_loss": loss})
        return Trial(rate, seed, time.monotonic() - start, score, loss if loss == loss else math.inf, predictions)

    def _predict(self, trainer: Any, split: str) -> tuple[list[str], float]:
        """In the order of their lengths, which needs the least padding."""
        examples = self.task.examples[split]
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index]["input_ids"]))
        output = trainer.predict([examples[index] for index in order], metric_key_prefix="eval")
        # Several processes fill their last batches up with repeats.
        texts = dict(zip(order, self.task.answers(output.predictions)[: len(order)], strict=True))
        return [texts[index] for index in range(len(examples))], output.metrics.get("eval_loss", math.nan)
