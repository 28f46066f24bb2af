"""`transformers.AdamW`."""

from typing import Any

import torch

from .notice import warn


# So late a step that both of Adam's bias corrections are 1.
_LATE_STEP = 1e9


class AdamW(torch.optim.AdamW):
    """torch's AdamW with the defaults that this class had, and its switch for the bias correction."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        if not no_deprecation_warning:
            warn(f"`transformers.AdamW` is now `torch.optim.AdamW(..., eps={eps}, weight_decay={weight_decay})`.")
        super().__init__(params, lr, betas, eps, weight_decay)
        self.defaults["correct_bias"] = correct_bias

    def _init_group(self, group: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = super()._init_group(group, *args, **kwargs)
        if not group.get("correct_bias", self.defaults["correct_bias"]):
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.state[parameter]["step"].fill_(_LATE_STEP)
        return result
