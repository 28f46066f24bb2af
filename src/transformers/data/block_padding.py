"""Chooses how far the data collators pad a batch for BigBird's block sparse attention."""

from collections.abc import Callable, Collection, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..utils import PaddingStrategy


BLOCK_SPARSE = "block_sparse"

_MODEL_TYPES = ("big_bird", "bigbird_pegasus")
_COLUMNS_THAT_TOKENIZERS_PAD = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


@dataclass(frozen=True)
class BlockLayout:
    """The shape of a model's block sparse attention."""

    block_size: int
    max_positions: int
    num_random_blocks: int = 3

    def whole_blocks(self, length: int) -> int:
        """`length`, rounded up to a multiple of the block size."""
        return -(-length // self.block_size) * self.block_size

    @property
    def least_sparse_length(self) -> int:
        """The model uses full attention up to 2 global blocks, 3 sliding ones and twice the random ones."""
        return (6 + 2 * self.num_random_blocks) * self.block_size

    def sparse_length(self, length: int) -> int:
        """The shortest length that holds `length` tokens and at which sparse attention runs."""
        padded = max(self.whole_blocks(length), self.least_sparse_length)
        if padded > self.max_positions:
            raise ValueError(
                f'`pad_to_multiple_of="{BLOCK_SPARSE}"` needs {padded} positions for a batch of {length} tokens, but '
                f"the model has {self.max_positions}. Truncate longer texts, use a model with a larger "
                "`max_position_embeddings` or a smaller `block_size` or `num_random_blocks`, or leave "
                "`pad_to_multiple_of` unset, so that short batches get full attention."
            )
        return padded


# Holds the layout of the model that a batch is being collated for: `None` if it has none, unset if it is not known.
_model_layout: ContextVar[BlockLayout | None] = ContextVar("model_layout")


def _big_bird_config(model: Any) -> Any:
    # The outermost config, so that DDP, `torch.compile` and modules of the user's own are seen through.
    for module in model.modules() if hasattr(type(model), "modules") else [model]:
        config = getattr(module, "config", None)
        if isinstance(model_type := getattr(config, "model_type", None), str):
            return config if model_type in _MODEL_TYPES else None
    return None


def layout_of_config(config: Any) -> BlockLayout | None:
    """That of a BigBird's config, if its attention is sparse."""
    if config is None or config.attention_type != BLOCK_SPARSE or config.is_decoder:
        return None
    return BlockLayout(config.block_size, config.max_position_embeddings, config.num_random_blocks)


def _layout_of_tokenizer(tokenizer: Any) -> BlockLayout | None:
    block_size = getattr(type(tokenizer), "attention_block_size", None)
    return None if block_size is None else BlockLayout(block_size, tokenizer.model_max_length)


def _find_layout(collator: Any) -> BlockLayout | None:
    try:
        return _model_layout.get()
    except LookupError:
        model = getattr(collator, "model", None)
    # `DataCollatorForSeq2Seq` is often given the name of a checkpoint as its model.
    if model is None or isinstance(model, str):
        return _layout_of_tokenizer(collator.tokenizer)
    return layout_of_config(_big_bird_config(model))


def _requested_layout(collator: Any) -> BlockLayout | None:
    """The layout to pad for, or `None` if the collator's own `pad_to_multiple_of` applies as it is."""
    requested = collator.pad_to_multiple_of
    padding = getattr(collator, "padding", True)
    if requested is None:
        # Any other strategy asks for an exact length.
        layout = _find_layout(collator) if padding in (True, PaddingStrategy.LONGEST) else None
        if layout is None or "attention_mask" not in collator.tokenizer.model_input_names:
            return None
        return None if getattr(collator.tokenizer, "pad_token", None) is None else layout
    if not isinstance(requested, str):
        return None
    if requested != BLOCK_SPARSE:
        raise ValueError(f'`pad_to_multiple_of` must be an integer, "{BLOCK_SPARSE}" or None, not {requested!r}.')
    if padding in (False, PaddingStrategy.DO_NOT_PAD):
        raise ValueError(f'`pad_to_multiple_of="{BLOCK_SPARSE}"` has no effect without padding. Pass `padding=True`.')
    if (layout := _find_layout(collator)) is None:
        raise ValueError(
            f'`pad_to_multiple_of="{BLOCK_SPARSE}"` needs a BigBird or BigBirdPegasus encoder whose config has '
            f'`attention_type="{BLOCK_SPARSE}"`. Give such a model to `Trainer` or to `DataCollatorForSeq2Seq`, or '
            "pass an integer."
        )
    return layout


def _column_lengths(features: Any) -> dict[str, list[int | None]]:
    """For each column, the length of its value in each row. It takes what `tokenizer.pad` takes."""
    if isinstance(features, Mapping):
        columns = dict(features)
    else:
        columns = {name: [row.get(name) for row in features] for name in features[0]} if len(features) else {}
    lengths = {name: [_length(value) for value in rows] for name, rows in columns.items() if _length(rows)}
    if None in lengths.get("input_ids", ()):  # A single example, not a batch.
        return {name: [_length(value)] for name, value in columns.items()}
    return lengths


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 else None


def _padded_length(collator: Any, layout: BlockLayout, lengths: Mapping[str, list[int | None]]) -> int | None:
    longest = max(length or 0 for length in lengths["input_ids"])
    if collator.pad_to_multiple_of is None:
        return padded if 0 < (padded := layout.whole_blocks(longest)) <= layout.max_positions else None
    if getattr(collator, "padding", True) == PaddingStrategy.MAX_LENGTH:
        longest = collator.max_length or collator.tokenizer.model_max_length
    return layout.sparse_length(longest)


def input_multiple(collator: Any, features: Any, rebuilt_columns: Collection[str] = ()) -> int | None:
    """
    The value to give `tokenizer.pad` as `pad_to_multiple_of` for one batch.

    Args:
        collator (`Any`):
            A collator with the attributes `tokenizer` and `pad_to_multiple_of`, and optionally `padding`,
            `max_length` and `model`.
        features (`list[dict]` or `dict[str, list]`):
            The batch that is about to be padded.
        rebuilt_columns (`Collection[str]`, *optional*):
            Columns of `features` that the collator overwrites afterwards.
    """
    if (layout := _requested_layout(collator)) is None:
        return collator.pad_to_multiple_of
    lengths = _column_lengths(features)
    if "input_ids" not in lengths:
        return None
    if collator.pad_to_multiple_of is None:
        # Rows of one length may carry columns with a value per token, which nothing would pad along with the tokens.
        others = lengths.keys() - {*_COLUMNS_THAT_TOKENIZERS_PAD, *rebuilt_columns}
        if any(lengths[name] == lengths["input_ids"] for name in others):
            return None
    return _padded_length(collator, layout, lengths)


def label_multiple(collator: Any, features: Any, labels: Any, label_length: int) -> int | None:
    """As [`input_multiple`], for the `labels` of `features`, which need `label_length` tokens."""
    if (layout := _requested_layout(collator)) is None:
        return collator.pad_to_multiple_of
    if [len(row) for row in labels] == _column_lengths(features).get("input_ids"):
        return input_multiple(collator, features)
    # A decoder's attention is never sparse, so "block_sparse" does not lengthen its targets any further.
    return layout.block_size if layout.whole_blocks(label_length) <= layout.max_positions else None


def as_features(collator: Any, examples: Any) -> Any:
    """Turns bare rows of token ids that will be padded to blocks into features, so that they get an attention mask."""
    if isinstance(examples[0], Mapping) or _requested_layout(collator) is None:
        return examples
    return [{"input_ids": row.tolist() if hasattr(row, "tolist") else list(row)} for row in examples]


@dataclass
class _CollatorForModel:
    data_collator: Callable
    layout: BlockLayout | None

    def __call__(self, features: Any) -> Any:
        # Neither a change to the user's collator, which may serve other models, nor a copy, which would fork its
        # random state. This also reaches a collator that a function of the user's calls.
        token = _model_layout.set(self.layout)
        try:
            return self.data_collator(features)
        finally:
            _model_layout.reset(token)


def collate_for_model(collate_fn: Callable, model: Any, data_collator: Any, tokenizer: Any) -> Callable:
    """
    Makes `model` decide the block padding in `collate_fn`, which is `data_collator` or calls it. Where BigBird plays
    no part, `collate_fn` itself is returned.
    """
    config = _big_bird_config(model)
    tokenizers = (tokenizer, getattr(data_collator, "tokenizer", None))
    has_block_size = any(map(_layout_of_tokenizer, tokenizers))
    if config is None and not has_block_size and _big_bird_config(getattr(data_collator, "model", None)) is None:
        return collate_fn
    return _CollatorForModel(collate_fn, layout_of_config(config))
