"""`--size auto`: the size that should reach the lowest loss on this machine in the time, of those that the text can fill."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from ..console import quiet, say
from ..data.run_corpus import RunCorpus
from ..data.tokenizer import given_tokenizer
from ..job import Job
from ..model.build import ModelBuilder
from ..model.config import all_configs
from ..model.short_head import fits_short_head
from ..settings.defaults import with_defaults
from ..settings.flags import Flags
from ..settings.plan import Settings
from ..settings.sizes import SIZES
from ..training.step_check import enable_fast_step


_BYTES_PER_TOKEN = 4
_TIMED_STEPS = 3
# A rule of thumb. However long the time, a much larger model would learn the text by heart.
_WEIGHTS_PER_TOKEN = 2


@dataclass(frozen=True)
class _Candidate:
    name: str
    weights: int
    tokens: float

    @property
    def loss(self) -> float:
        """Less a constant, by the Chinchilla law as Besiroglu and others (2024) fitted it."""
        return 482.01 / self.weights**0.3478 + 2085.43 / self.tokens**0.3658

    def __str__(self) -> str:
        return f"--size {self.name} has {self.weights / 1e6:,.1f} million weights, and would see about {self.tokens / 1e6:,.1f} million tokens"


def flags_of_size(job: Job, name: str) -> Flags:
    """The choice, with the defaults that follow from it."""
    record = job.start.record
    plan = with_defaults(record.flags | {"auto_size": name}, record.objects, record.model_type)
    return {flag: value for flag, value in plan.items() if record.plan.get(flag) != value}


def _tokens_per_second(model: Any, settings: Settings) -> float:
    """A rough figure, from random tokens and before there is a tokenizer. The best size goes only by its root."""
    args = settings.training
    shape = args.per_device_train_batch_size, settings.objective.max_seq_length
    ids = torch.randint(5, model.get_input_embeddings().num_embeddings, shape, device=args.device)
    if settings.run.fast_training and (hasattr(model, "enable_fast_training") or fits_short_head(model)):
        enable_fast_step(model)
    optimizer, seconds = torch.optim.AdamW(model.to(args.device).train().parameters(), 0.0), []
    for _ in range(_TIMED_STEPS):
        began = time.monotonic()
        with torch.autocast(args.device.type, torch.bfloat16 if args.bf16 else torch.float16, args.bf16 or args.fp16):
            loss = model(input_ids=ids, labels=ids)["loss"]
        loss.backward()
        optimizer.step()
        # This waits for the device.
        loss.item()
        seconds.append(time.monotonic() - began)
    return ids.numel() * args.world_size * max(args.n_gpu, 1) / min(seconds)


def _choose(job: Job, settings: Settings, corpus: RunCorpus) -> str:
    text_tokens = sum(each.text_bytes for each in corpus.splits.sources("train")) / _BYTES_PER_TOKEN or math.inf
    with quiet():
        tokenizer = given_tokenizer(job, settings)
    best, why = None, "No size is larger"
    for name in SIZES:
        sized = settings.with_values(flags_of_size(job, name))
        builder = ModelBuilder(sized.model, job.code("model_class"))
        with quiet():
            config = builder.config(settings.model_type)
            for part in all_configs(config):
                part.update({"decoder_start_token_id": 0, "pad_token_id": 0})
                part.update({"vocab_size": len(tokenizer)} if tokenizer else {})
            weights = builder.outline(config).num_parameters()
            if best and weights > _WEIGHTS_PER_TOKEN * text_tokens:
                why = f"--size {name} is too large for a text of about {text_tokens / 1e6:,.1f} million tokens"
                break
            try:
                speed = _tokens_per_second(builder.from_config(config), sized)
            except torch.OutOfMemoryError:
                if best is None:
                    raise
                why = f"--size {name} does not fit into memory"
                break
        candidate = _Candidate(name, weights, speed * 60 * (settings.run.max_minutes or 0))
        if best and candidate.loss > best.loss:
            why = f"{candidate}, which is too few to gain from them"
            break
        best = candidate
    say(f"The size is chosen: {best}. {why}.")
    return best.name  # type: ignore[union-attr]


def with_auto_size(job: Job, settings: Settings) -> tuple[Job, Settings, RunCorpus]:
    """The corpus that it has looked at need not be read again."""
    with quiet():
        corpus = RunCorpus(job, settings, given_tokenizer(job, settings))
    flags = flags_of_size(job, job.processes.first(lambda: _choose(job, settings, corpus)))
    corpus.job, corpus.settings = job.with_plan(flags), settings.with_values(flags)
    return corpus.job, corpus.settings, corpus
