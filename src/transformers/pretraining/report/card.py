"""Writes a run's model card. Whatever a user typed stands in it as code, so that it stays text."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..data.prepare import PreparedText
from ..distributed.fsdp import own_class
from ..folder.names import PLOT_NAME
from ..folder.record import RunRecord
from ..model.carried_code import Code
from ..model.token_ids import vocabulary_size
from ..objectives.catalog import kind_of, noise_defaults
from ..settings.flags import Flags, spell, without
from ..settings.plan import Plan
from .markdown import block, code


# They belong to one person's machine or account.
_PERSONAL = ("cache_dir", "push_to_hub", "hub_model_id", "hub_private_repo")
_RESULTS = {
    "loss": "Nats per label token",
    "cross_entropy": "The same, without what the model adds to its loss",
    "perplexity": "The exponential of the cross-entropy",
    "accuracy": "The share of label tokens that are the model's first guess",
    "blank_accuracy": "The share of blanks that it fills exactly, given the blanks before them",
    "context_gain": "How much the loss rises with another example's input",
    "bits_per_byte": "Of the predicted text; comparable across tokenizers",
}
_TEMPLATE = """\
---
{{ card_data }}
---

# {{ code(name) }}

A {{ code(class_name) }} with {{ parameters }} parameters and a vocabulary of {{ vocabulary }}, \
{{ "trained further from " ~ code(origin) if origin else "trained from scratch" }} with {{ objective }}. It was made by \
`transformers pretrain`, and loads in a Transformers without that command.

## Use

{% if transform %}**Pass any text through {{ code(transform) }} first.** The model has seen only what that function \
returns, and it is not in this folder.

{% endif %}{% for input, output in uses.items() %}- {{ code(input) }}: {{ output }}
{% endfor %}
For any other task, fine-tune it first, and keep its tokenizer.

{{ loading }}

## Training

{% for fact in facts %}- {{ fact }}
{% endfor %}
{{ how_to_repeat }}

## Results

| Result | Value | Meaning |
|---|---|---|
{% for key, meaning in results.items() if key in metrics %}\
| {{ code(key) }} | {{ "%.4f" | format(metrics[key]) }} | {{ meaning }} |
{% endfor %}
![The loss by step]({{ plot }})

## Limits

The model has learned from the text above, whose content this run did not examine, and may repeat that text and its \
biases. It was measured only as shown here.

"""


def invocation(flags: Flags, objects: dict[str, str], command: str = "pretrain") -> str:
    if not objects:
        return f"transformers {command} {spell(flags)}".strip()
    arguments = [f"{name.removeprefix('pretrained_')}=...,  # {json.dumps(text)}" for name, text in objects.items()]
    arguments += [f"{name}={value!r}," for name, value in flags.items()]
    return "\n    ".join([f"transformers.{command}(", *arguments]) + "\n)"


def _how_to_repeat(record: RunRecord) -> str:
    steps, plan = [], record.plan
    for index, (step, flags) in enumerate(record.history):
        # What followed from the machine's speed would come out otherwise.
        if "max_minutes" in flags:
            timed = [count for start, count in record.timed_steps if start <= step]
            flags = without(flags, ["max_minutes"]) | {"max_steps": timed[-1]}
        if size := plan.get("auto_size"):
            flags = flags | {"size": size} | ({"objective": plan["objective"]} if plan["objective"] else {})
            flags |= {} if "model_class" in flags | record.objects else {"model_type": record.model_type}
        place = {"output_dir": "repeated"}
        place |= {"resume_from_checkpoint": f"repeated/checkpoint-{step}"} if index else {}
        steps.append(invocation(without(flags, _PERSONAL) | place, record.objects))
    changed = " Its flags, text or code changed on the way, so each further command goes on from that step."
    lead = f"This repeats the run.{changed if len(steps) > 1 else ''}"
    return f"{lead}\n\n{block('python' if record.objects else 'bash', chr(10).join(steps))}"


def on_the_hub(name: str | None) -> list[str] | None:
    return [name] if name and re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).exists() else None


def loading_code(model: Any, carried: Code | None, auto_class: str) -> str:
    trust = ", trust_remote_code=True" if carried and carried.files else ""
    start = f'from transformers import {auto_class}, AutoTokenizer\n\nfolder = "path/to/this/model"\n'
    start += f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})\n"
    if carried and carried.obstacle:
        return f"{start}model = {own_class(model).__name__}.from_pretrained(folder)  # Its code is not in this folder."
    return f"{start}model = {auto_class}.from_pretrained(folder{trust})"


def _tokenizer_facts(plan: Plan, record: RunRecord) -> list[str]:
    names = ("tokenizer_name", "extend_tokenizer", "replace_tokenizer", "src_lang")
    flags = {name: value for name in names if (value := getattr(plan.model, name))}
    return [f"Tokenizer: {code(spell(flags))}"] * bool(flags) + [
        f"Lost by the tokenizer, in a sample of {code(name) if name else 'the text'}: {characters:.2%} of the "
        f"characters and {spaces:.2%} of the spaces"
        for name, (characters, spaces) in record.lost_text.items()
    ]


def _transform(record: RunRecord) -> str | None:
    return record.flags.get("transform") or record.objects.get("transform")


def _facts(plan: Plan, record: RunRecord, text: PreparedText) -> list[str]:
    args, noise = plan.training, plan.objective
    transform = _transform(record)
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    untuned = ", ".join(map(code, record.plan.get("untuned", ())))
    noise_flags = {name: getattr(noise, name) for name in noise_defaults(noise.objective)}
    noise_flags = {name: value for name, value in noise_flags.items() if value is not False}
    return [
        f"Text: {code(text.name)}" + (f", passed through {code(transform)}" if transform else ""),
        *(f"Source: {code(each.name)}, with {each.share:.1%} of the tokens" for each in text.rows.shares),
        *_tokenizer_facts(plan, record),
        *([f"Noise: {code(spell(noise_flags))}"] if noise_flags else []),
        *([f"Initial values: {code('--init tuned')}"] if plan.model.init == "tuned" else []),
        *([f"Tuned in a plain model, but not in this one: {untuned}"] if untuned else []),
        f"Length: {record.step:,} steps of {plan.step_rows:,} rows of up to {noise.max_seq_length:,} input tokens",
        f"Optimizer: {code(plan.optimizer_flags)}",
        f"Hardware: {args.world_size} process(es) on {args.device.type}, in {precision}",
        "Software: " + ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch", "datasets")),
    ]


def write_card(
    path: Path,
    plan: Plan,
    record: RunRecord,
    model: Any,
    carried: Code | None,
    text: PreparedText,
    metrics: dict[str, float],
) -> None:
    objective, tag = text.objective, kind_of(plan.objective.objective).tag
    results = {f"{split}_{name}": what for split in ("train", "eval", "test") for name, what in _RESULTS.items()}
    for part, names in (("denoiser" if tag else "task", objective.tasks()), ("source", text.rows.validation_rows)):
        keys = (f"eval_{name}_{metric}" for name in names for metric in ("loss", "bits_per_byte"))
        results |= dict.fromkeys(keys, f"The same, on that {part} alone")
    header = ModelCardData(
        library_name="transformers",
        tags=[model.config.model_type, "pretraining", *([tag] if tag else [])],
        base_model=on_the_hub(plan.model.model_name_or_path),
        datasets=on_the_hub(plan.corpus.dataset_name),
    )
    ModelCard.from_template(
        header,
        template_str=_TEMPLATE,
        code=code,
        name=Path(plan.training.output_dir or "").name,
        class_name=own_class(model).__name__,
        parameters=f"{model.num_parameters():,}",
        vocabulary=f"{vocabulary_size(model.config):,}",
        origin=record.flags.get("model_name_or_path") or record.objects.get("pretrained_model"),
        objective=objective.name if tag else code(objective.name),
        transform=_transform(record),
        uses=objective.uses(),
        loading=block("python", loading_code(model, carried, plan.family.architecture.auto_class.__name__)),
        facts=_facts(plan, record, text),
        how_to_repeat=_how_to_repeat(record),
        results=results,
        metrics=metrics,
        plot=PLOT_NAME,
    ).save(path)
