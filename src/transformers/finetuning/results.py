"""What a fine-tuning run leaves in its folder: scores, predictions, the model and its card."""

import json
import random
import statistics
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..pretraining.folder.names import CARD_NAME, PREDICTION_NAMES
from ..pretraining.folder.record import RunRecord
from ..pretraining.model.carried_code import read_code
from ..pretraining.report.card import invocation, loading_code, on_the_hub
from ..pretraining.report.markdown import block, code
from ..pretraining.settings.flags import without
from .rows import Row
from .tasks.base import Task


_PARTS = 20
_TEMPLATE = """\
---
{{ card_data }}
---

# {{ code(name) }}

{{ "The architecture of " if plan.untrained }}{{ code(plan.model_name_or_path) }}\
{{ ", without its weights," if plan.untrained }} fine-tuned by `transformers finetune` to {{ verb }} \
{{ code(target_column) }} from {{ code(input_column) }}.

## Use

{{ use }}
{% if transform %}
Pass each input through {{ code(transform) }} first. The answers are in that form too.
{% endif %}
## Results

| Split | Rows | {{ code(plan.metric) }} | By seed |
|---|---|---|---|
{% for split in splits %}| {{ split }} | {{ metrics[split ~ "_rows"] }} | {{ "%.1f" | format(metrics[split ~ "_score"]) }} \
| {{ metrics[split ~ "_scores"] | map("round", 1) | join(", ") }} |
{% endfor %}
Each seed had {{ plan.max_steps }} steps of {{ plan.total_batch_size }} of the {{ metrics.train_rows }} training rows, \
at a learning rate of {{ metrics.learning_rate }}. These weights are seed {{ metrics.seed }}'s, which did best on the \
validation rows. It was measured only as shown here.

{{ repeat }}

"""


def scores_of(task: Task, split: str, by_seed: list[list[str]]) -> dict[str, Any]:
    """With the scores on random parts of the rows, from which `compare` sees how much another sample would differ."""
    targets = task.targets(split)
    scores = [task.metric(predictions, targets) for predictions in by_seed]
    order, count = random.Random(0).sample(range(len(targets)), len(targets)), min(_PARTS, len(targets))
    parts = [order[index::count] for index in range(count)]
    by_part = [
        statistics.fmean(task.metric([each[row] for row in part], [targets[row] for row in part]) for each in by_seed)
        for part in parts
    ]
    return {f"{split}_score": statistics.fmean(scores), f"{split}_scores": scores, f"{split}_part_scores": by_part}


def write_predictions(folder: Path, split: str, rows: list[Row], by_seed: list[list[str]], saved: int) -> None:
    """`prediction` is that of the seed whose model is `saved`."""
    with open(folder / PREDICTION_NAMES[split], "w", encoding="utf-8") as file:
        for row, answers in zip(rows, zip(*by_seed), strict=True):
            line = row._asdict() | {"prediction": answers[saved], "predictions_by_seed": answers}
            file.write(json.dumps(line, ensure_ascii=False) + "\n")


def write_card(folder: Path, name: str, record: RunRecord, task: Task, model: Any, metrics: dict[str, Any]) -> None:
    plan, example = record.plan, f"{task.prefix} Your input".lstrip()
    use = f"{loading_code(model, read_code(model), task.auto_class)}\n{task.usage(example)}"
    command = invocation(without(record.flags, ["cache_dir"]), record.objects, "finetune")
    base = None if plan.get("untrained") else on_the_hub(plan["model_name_or_path"])
    ModelCard.from_template(
        ModelCardData(library_name="transformers", tags=[model.config.model_type], base_model=base),
        template_str=_TEMPLATE,
        code=code,
        name=name,
        verb="choose" if task.classifies else "write",
        plan=plan,
        metrics=metrics,
        input_column=plan.get("input_column", "input"),
        target_column=plan.get("target_column", "target"),
        transform=plan.get("transform") or record.objects.get("transform"),
        splits=[split for split in PREDICTION_NAMES if f"{split}_score" in metrics],
        use=block("python", use),
        repeat=block("python" if record.objects else "bash", command),
    ).save(folder / CARD_NAME)
