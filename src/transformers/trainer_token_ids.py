"""Names the cause when a batch holds token ids for which the model has no embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .tokenization_utils_base import PreTrainedTokenizerBase
from .trainer_utils import unwrap_peft_model


class TokenIdCheck:
    """
    Looks at the first batch, and at later ones only if the tokenizer has more tokens than the model has embeddings.
    It does so before the lookup, which on a GPU would end in a device-side assertion.
    """

    def __init__(self) -> None:
        self._batch: Mapping[str, Any] = {}
        self._checks_all: bool | None = None

    def note(self, inputs: Any) -> None:
        """`inputs` is the batch that runs next."""
        names = ("input_ids", "decoder_input_ids", "labels")
        is_usable = isinstance(inputs, Mapping) and inputs.get("inputs_embeds") is None
        self._batch = {name: inputs[name] for name in names if name in inputs} if is_usable else {}

    def check(self, trainer: Any, inputs: Any) -> None:
        """`inputs` is about to go to the model as it is."""
        if self._checks_all is False:
            return
        self.note(inputs)
        model = _model(trainer)
        # Other models may give an id another meaning, such as the place of an image.
        is_librarys = str(type(model).forward.__module__).startswith("transformers.models.")
        is_plain = is_librarys and not getattr(getattr(model, "config", None), "sub_configs", True)
        if self._checks_all is None:
            self._checks_all = is_plain and 0 < _size(model, "input") < _tokenizer_size(trainer)
        if is_plain:
            self._raise_if_beyond(trainer)

    def explain(self, trainer: Any, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """For `ExitStack.push`. On a CPU, a lookup that no check has preceded can still be explained."""
        if isinstance(error, IndexError):
            self._raise_if_beyond(trainer)

    def _raise_if_beyond(self, trainer: Any) -> None:
        model = _model(trainer)
        limits = {"input_ids": _size(model, "input")}
        if (outputs := _size(model, "output")) and trainer.compute_loss_func is None:
            limits |= dict.fromkeys(["decoder_input_ids", "labels"], max(limits["input_ids"], outputs))
        for name, limit in limits.items():
            ids = self._batch.get(name)
            if not (limit and isinstance(ids, torch.Tensor) and ids.numel()) or ids.is_floating_point():
                continue
            if (largest := int(ids.max())) >= limit:
                tokens = _tokenizer_size(trainer)
                has = f"has {tokens}" if tokens > largest else f"that made it has at least {largest + 1}"
                raise ValueError(
                    f"`{name}` holds the token id {largest}, but the model has embeddings for only {limit} tokens. The "
                    f"tokenizer {has} tokens. Build the model with `vocab_size=len(tokenizer)`, since "
                    "`tokenizer.vocab_size` leaves out added tokens, or call "
                    "`model.resize_token_embeddings(len(tokenizer))`."
                )


def _model(trainer: Any) -> Any:
    return unwrap_peft_model(getattr(trainer.model, "_orig_mod", trainer.model))


def _size(model: Any, side: str) -> int:
    """The number of tokens in the `"input"` or `"output"` embeddings, or 0 if that is not known."""
    try:
        layer = getattr(model, f"get_{side}_embeddings")()
    except (AttributeError, NotImplementedError):
        return 0
    layer = getattr(layer, "base_layer", layer)
    if not isinstance(layer, nn.Embedding if side == "input" else nn.Linear):
        return 0
    # A sharded weight is shorter than the layer says, and one that was replaced by hand may be longer.
    stated = layer.num_embeddings if isinstance(layer, nn.Embedding) else layer.out_features
    return max(stated, len(layer.weight)) if type(layer.weight) is nn.Parameter else stated


def _tokenizer_size(trainer: Any) -> int:
    owners = (trainer.processing_class, trainer.data_collator)
    found = [getattr(owner, "tokenizer", owner) for owner in owners]
    return max((len(each) for each in found if isinstance(each, PreTrainedTokenizerBase)), default=0)
