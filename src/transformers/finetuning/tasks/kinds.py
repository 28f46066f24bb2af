"""Chooses how a model gives its answers, and what stands before its inputs."""

from typing import Any

from ...configuration_utils import PreTrainedConfig
from ...models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
from ...pretraining.families import DECODER, ENCODER_DECODER, family_of_config, is_classifier
from ...pretraining.objectives.ul2 import Denoiser
from ...pretraining.settings.flags import Flags
from .base import Task
from .classifying import ClassifyingTask
from .continuing import ContinuingTask
from .writing import WritingTask


def task_class(asked: str | None, config: PreTrainedConfig, own_class: Any, has_classes: bool) -> type[Task]:
    """As `--answers` has `asked` or else, for a model that can do both, as the targets suggest."""
    kind = family_of_config(config).architecture
    if kind is ENCODER_DECODER:
        if asked == "classes":
            raise ValueError("An encoder-decoder writes the name of each class. Drop --answers.")
        return WritingTask
    can_classify = is_classifier(own_class) if own_class else type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    can_write = kind is DECODER and not (own_class and can_classify)
    if can_write and (asked == "text" or not (asked or (has_classes and can_classify))):
        return ContinuingTask
    if asked == "text" or not (asked or has_classes):
        raise ValueError(
            "This model can choose a class, but cannot write, and the targets look like text. If they are classes, "
            "pass --answers classes. Otherwise use an encoder-decoder or a causal model."
        )
    if not can_classify:
        raise ValueError(
            "The library has no classifier with this model's own layers. Write a subclass of one of its "
            "...ForSequenceClassification classes that has them, and name it in --model_class."
        )
    return ClassifyingTask


def default_prefix(plan: Flags, is_classification: bool) -> str:
    """A UL2 run's first for classes, and else the one under which it learned to continue a text."""
    denoisers = [Denoiser.parse(text) for text in plan.get("denoisers") or ()]
    fitting = [each for each in denoisers if each.span is None and not is_classification] + denoisers
    return plan.get("prefix", fitting[0].prefix if fitting else "")
