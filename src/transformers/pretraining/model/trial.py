"""Tries whether a model that is not known to work can be pretrained."""

from typing import Any

import torch

from ..families import family_of_config


_TRIED_TOKENS = 16


def _encoder_decoder_fault(model: Any, inputs: torch.Tensor, labels: torch.Tensor) -> str | None:
    """It must predict each label from its input and the labels before."""
    place = (labels.shape[1] - 1) // 2
    changed = labels.clone()
    changed[0, place] = next(each for each in inputs[0].tolist()[1:] + [0, 1] if each != labels[0, place])
    one, other = (model(input_ids=inputs, labels=each) for each in (labels, changed))
    moved = (one.logits - other.logits).abs().amax((0, 2))
    if not torch.isfinite(one.loss) or len(moved) != labels.shape[1]:
        return "it does not give a finite loss and a prediction for each label"
    if not moved[place + 1 :].any():
        return "its decoder does not read the labels before the one that it predicts"
    if moved[: place + 1].max() > 0.01 * moved[place + 1 :].max():
        return "its decoder sees the label that it is to predict"
    return None


def _single_stack_fault(model: Any, inputs: torch.Tensor, is_causal: bool) -> str | None:
    """A masked model must read the whole row and predict a label in its place, and a causal one from the place before."""
    place = inputs.shape[1] // 2
    changed = inputs.clone()
    changed[0, place] = next(each for each in inputs[0].tolist()[1:] + [0, 1] if each != inputs[0, place])

    def given(ids: torch.Tensor, label: Any) -> Any:
        labels = torch.full_like(ids, -100)
        labels[0, place] = label
        return model(input_ids=ids, labels=labels)

    one, other = (given(ids, inputs[0, place]) for ids in (inputs, changed))
    if not torch.isfinite(one.loss) or one.logits.shape[:2] != inputs.shape:
        return "it does not give a finite loss and a prediction for each token"
    moved = (one.logits - other.logits).abs().amax((0, 2))
    if is_causal and moved[:place].max() > 1e-4 * moved[place:].max():
        return "it sees the token that it is to predict"
    if not (moved[place + 1 :] if is_causal else moved[:place]).any():
        return f"it does not read the tokens {'before' if is_causal else 'after'} the one that it predicts"
    # Two labels that the right place tells apart, in the other order than the wrong place does.
    right, wrong = one.logits[0, [place - 1, place] if is_causal else [place, place - 1]]
    likely, unlikely = (right - wrong).argmax(), (right - wrong).argmin()
    rise = given(inputs, unlikely).loss - given(inputs, likely).loss
    if abs(rise - (right[likely] - right[unlikely])) > abs(rise - (wrong[likely] - wrong[unlikely])):
        return f"its loss does not set each label against the logits {'of the place before' if is_causal else 'in its place'}"
    return None


def try_out(model: Any, batch: dict[str, torch.Tensor]) -> None:
    inputs, labels = (batch[name][:1].to(model.device) for name in ("input_ids", "labels"))
    predicts, was_training = family_of_config(model.config).architecture.predicts, model.training
    try:
        with torch.no_grad():
            if predicts == "target":
                fault = _encoder_decoder_fault(model.eval(), inputs, labels)
            else:
                fault = _single_stack_fault(model.eval(), inputs[:, :_TRIED_TOKENS], predicts == "next")
    except Exception as error:
        fault = f"given `input_ids` and `labels`, it raises {error!r:.200}"
    finally:
        model.train(was_training)
    if fault:
        raise ValueError(
            f"{type(model).__name__} cannot be pretrained this way: {fault}. Choose another family, or mend that in a "
            "subclass and name it in --model_class."
        )
