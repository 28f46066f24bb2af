"""The special tokens that a model's config names, for a tokenizer that does not name them itself."""

import copy
from collections.abc import Mapping
from typing import Any

from ..families import DECODER, ENCODER, family_of, saved_type


def token_named_in(config: Mapping[str, Any], role: str, tokenizer: Any) -> str | None:
    """An ordinary piece does not count, since the id may only be a default."""
    ids = config.get(f"{role}_token_id")
    index = ids[0] if isinstance(ids, list) and ids else ids
    is_known = index in tokenizer.added_tokens_decoder and index != tokenizer.unk_token_id
    return tokenizer.convert_ids_to_tokens(index) if is_known else None


def with_ids_of_config(tokenizer: Any, config: Mapping[str, Any]) -> Any:
    """`tokenizer`, or a copy with the EOS and padding that it lacks, and that the `config` of its own model has."""
    roles = {ENCODER: ("pad",), DECODER: ("eos",)}.get(
        family_of(saved_type(dict(config))).architecture, ("eos", "pad")
    )
    lacking = (role for role in roles if getattr(tokenizer, f"{role}_token_id") is None)
    if found := {f"{role}_token": name for role in lacking if (name := token_named_in(config, role, tokenizer))}:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens(found)
    return tokenizer
