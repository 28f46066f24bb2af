"""Tries whether a model of an undeclared family can be pretrained."""

from typing import Any

import torch


def try_out(model: Any, batch: dict[str, torch.Tensor]) -> None:
    """It must predict each label of `batch` from its input and the labels before."""
    inputs, labels = (batch[name][:1].to(model.device) for name in ("input_ids", "labels"))
    place = (labels.shape[1] - 1) // 2
    changed = labels.clone()
    changed[0, place] = next(each for each in inputs[0].tolist()[1:] + [0, 1] if each != labels[0, place])
    was_training, fault = model.training, None
    try:
        with torch.no_grad():
            one, other = (model.eval()(input_ids=inputs, labels=each) for each in (labels, changed))
        moved = (one.logits - other.logits).abs().amax((0, 2))
        if not torch.isfinite(one.loss) or len(moved) != labels.shape[1]:
            fault = "it does not give a finite loss and a prediction for each label"
        elif not moved[place + 1 :].any():
            fault = "its decoder does not read the labels before the one that it predicts"
        elif moved[: place + 1].max() > 0.01 * moved[place + 1 :].max():
            fault = "its decoder sees the label that it is to predict"
    except Exception as error:
        fault = f"given `input_ids` and `labels`, it raises {error!r:.200}"
    finally:
        model.train(was_training)
    if fault:
        raise ValueError(
            f"{type(model).__name__} cannot be pretrained this way: {fault}. Choose another family, or mend that in a "
            "subclass and name it in --model_class."
        )
