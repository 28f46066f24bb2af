"""
`--size auto`. A scaling law says which size would reach the lowest loss on this machine in the time. Larger ones did better
on tasks, so the choice is the next one up, if the text can fill it.
"""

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
# Smaller ones did worse on tasks even after two minutes. The one before it shows whether the law would stop there.
_LEAST, _BEFORE_LEAST = "tiny", "96"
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


def _candidate(job: Job, settings: Settings, name: str, most_weights: float) -> _Candidate | str:
    """Or what rules it out."""
    settings = settings.with_values(flags_of_size(job, name))
    builder, tokenizer = ModelBuilder(settings.model, job.code("model_class")), given_tokenizer(job, settings)
    config = builder.config(settings.model_type)
    for part in all_configs(config):
        part.update({"decoder_start_token_id": 0, "pad_token_id": 0})
        part.update({"vocab_size": len(tokenizer)} if tokenizer else {})
    if (weights := builder.outline(config).num_parameters()) > most_weights:
        return f"The text is too short for the {weights / 1e6:,.1f} million weights of --size {name}"
    try:
        speed = _tokens_per_second(builder.from_config(config), settings)
    except torch.OutOfMemoryError:
        return f"The memory is too small for --size {name}"
    return _Candidate(name, weights, speed * 60 * (settings.run.max_minutes or 0))


def _choose(job: Job, settings: Settings, corpus: RunCorpus) -> str:
    text_tokens = sum(each.text_bytes for each in corpus.splits.sources("train")) / _BYTES_PER_TOKEN or math.inf
    names, best, why = list(SIZES), None, "No size is larger"
    for name in names[names.index(_BEFORE_LEAST) :]:
        most_weights = math.inf if name in (_BEFORE_LEAST, _LEAST) else _WEIGHTS_PER_TOKEN * text_tokens
        with quiet():
            found = _candidate(job, settings, name, most_weights)
        if isinstance(found, str):
            why = found
            break
        before, best = best, found
        if before and best.loss > before.loss:
            why = "A larger one would see too few to gain from its weights"
            break
    if best is None or best.name == _BEFORE_LEAST:
        raise ValueError(f"{why}. Lower --per_device_train_batch_size or --max_seq_length.")
    told = f"{best.weights / 1e6:,.1f} million weights, and has time for about {best.tokens / 1e6:,.1f} million tokens"
    say(f"--size {best.name} is chosen. It has {told}. {why}.")
    return best.name


def with_auto_size(job: Job, settings: Settings) -> tuple[Job, Settings, RunCorpus]:
    """The corpus that it has looked at need not be read again."""
    with quiet():
        corpus = RunCorpus(job, settings, given_tokenizer(job, settings))
    flags = flags_of_size(job, job.processes.first(lambda: _choose(job, settings, corpus)))
    corpus.job, corpus.settings = job.with_plan(flags), settings.with_values(flags)
    return corpus.job, corpus.settings, corpus
