"""Writes a run's model card. Whatever a user typed stands in it as code, so that it stays text."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from ..data.corpus.packing import PackedCorpus
from .fitting import vocabulary_size
from .flags import Flags, spell, without
from .objectives.base import Objective
from .objectives.catalog import OBJECTIVES, noise_defaults
from .optimizer_choice import told_recipe
from .outputs import PLOT_NAME
from .plan import Plan
from .record import RunRecord
from .sharding import own_class


# They belong to one person's machine or account.
_PERSONAL = ("cache_dir", "push_to_hub", "hub_model_id", "hub_private_repo")
_TAGS = {"span": "span-corruption", "prefix_lm": "prefix-lm", "bart": "denoising"}
_RESULTS = {
    "loss": "Nats per label token",
    "cross_entropy": "The same, without what the model adds to its loss",
    "accuracy": "The share of label tokens that are the model's first guess",
    "blank_accuracy": "The share of blanks that it fills exactly, given the blanks before them",
    "context_gain": "How much the loss rises with another example's input",
    "bits_per_byte": "Of the masked text; comparable across tokenizers",
}


def _fence(text: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def _code(value: object) -> str:
    text = " ".join(str(value).splitlines())
    padding = " " if "`" in text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _invocation(flags: Flags, objects: dict[str, str]) -> str:
    if not objects:
        return f"transformers pretrain {spell(flags)}".strip()
    arguments = [f"{name.removeprefix('pretrained_')}=...,  # {json.dumps(text)}" for name, text in objects.items()]
    arguments += [f"{name}={value!r}," for name, value in flags.items()]
    return "\n    ".join(["transformers.pretrain(", *arguments]) + "\n)"


def _how_to_repeat(record: RunRecord) -> str:
    steps = []
    for index, (step, flags) in enumerate(record.history):
        place = {"output_dir": "repeated"}
        place |= {"resume_from_checkpoint": f"repeated/checkpoint-{step}"} if index else {}
        steps.append(_invocation(without(flags, _PERSONAL) | place, record.objects))
    changed = " Its flags, text or code changed on the way, so each further command goes on from that step."
    lead = f"This repeats the run.{changed if len(steps) > 1 else ''}"
    return f"{lead}\n\n{_block('python' if record.objects else 'bash', chr(10).join(steps))}"


def _on_the_hub(name: str | None) -> list[str]:
    return [name] if name and re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).exists() else []


def write_card(
    path: Path,
    plan: Plan,
    record: RunRecord,
    model: Any,
    objective: Objective,
    corpus: str,
    metrics: dict[str, float],
    data: PackedCorpus,
) -> None:
    args, noise, class_name = plan.training, plan.objective, own_class(model).__name__
    kind = noise.objective if noise.objective in OBJECTIVES else None
    header = {
        "library_name": "transformers",
        "tags": [model.config.model_type, "pretraining", *([_TAGS.get(kind, kind)] if kind else [])],
        "base_model": _on_the_hub(plan.model.model_name_or_path),
        "datasets": _on_the_hub(plan.corpus.dataset_name),
    }
    origin = record.flags.get("model_name_or_path") or record.objects.get("pretrained_model")
    transform = record.flags.get("transform") or record.objects.get("transform")
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    rows = plan.step_rows
    settings = {name: getattr(noise, name) for name in noise_defaults(kind)}
    facts = [
        f"Text: {_code(corpus)}" + (f", passed through {_code(transform)}" if transform else ""),
        *(f"Source: {_code(each.name)}, with {each.share:.1%} of the tokens" for each in data.shares),
        *([f"Noise: {_code(spell(settings))}"] if settings else []),
        *([f"Initial values: {_code('--init tuned')}"] if record.plan.get("init") == "tuned" else []),
        f"Length: {record.step:,} steps of {rows:,} rows of up to {noise.max_seq_length:,} input tokens",
        f"Optimizer: {_code(told_recipe(plan))}",
        f"Hardware: {args.world_size} process(es) on {args.device.type}, in {precision}",
        "Software: " + ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch", "datasets")),
    ]
    results = [
        f"| `{split}_{name}` | {metrics[f'{split}_{name}']:.4f} | {meaning} |"
        for split in ("train", "eval", "test")
        for name, meaning in _RESULTS.items()
        if f"{split}_{name}" in metrics
    ]
    results += [
        f"| {_code(key)} | {metrics[key]:.4f} | The same, on that {part} alone |"
        for part, names in (("denoiser" if kind else "task", objective.tasks()), ("source", data.validation_rows))
        for name in names
        for key in (f"eval_{name}_loss", f"eval_{name}_bits_per_byte")
        if key in metrics
    ]
    use = 'from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\nfolder = "path/to/this/model"\n'
    use += "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
    is_own = not own_class(model).__module__.startswith("transformers.")
    if hasattr(model.config, "auto_map"):
        use += "model = AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=True)"
    elif is_own:
        use += f"model = {class_name}.from_pretrained(folder)  # Its code is not in this folder."
    else:
        use += "model = AutoModelForSeq2SeqLM.from_pretrained(folder)"
    parts = [
        f"---\n{yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)}---",
        f"# {_code(Path(args.output_dir or '').name)}",
        f"A {_code(class_name)} with {model.num_parameters():,} parameters and a vocabulary of "
        f"{vocabulary_size(model.config):,}, {f'trained further from {_code(origin)}' if origin else 'trained from scratch'} "
        f"with {objective.name if kind else _code(objective.name)}. It was made by `transformers pretrain`, and loads in a Transformers without that command.",
        "## Use",
        "\n".join(f"- {_code(text)}: {what}" for text, what in objective.uses().items()),
        "For any other task, fine-tune it first, and keep its tokenizer.",
        _block("python", use),
        "## Training",
        "\n".join(f"- {fact}" for fact in facts),
        _how_to_repeat(record),
        "## Results",
        "\n".join(["| Result | Value | Meaning |", "|---|---|---|", *results]),
        f"![The loss by step]({PLOT_NAME})",
        "## Limits",
        "The model has learned from the text above, whose content this run did not examine, and may repeat that text "
        "and its biases. It was measured only as shown here.",
    ]
    path.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")
