"""Finds the special tokens of a tokenizer whose files do not name them, as a bare .model or tokenizer.json does not."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import AddedToken

from ...data.byte_level_tokenizer_training import TokenLayout
from ...data.token_texts import spec_of
from ...tokenization_utils_tokenizers import TokenizersBackend
from ..console import say
from ..model.config_tokens import token_named_in


# The usual names of the piece for each role. The first that the file has is taken.
_NAMES = {
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("<pad>", "[PAD]"),
    "bos": ("<s>", "<bos>"),
    "eos": ("</s>", "<eos>", "<|endoftext|>", "[EOS]"),
}


def _open(path: Path) -> tuple[TokenizersBackend, dict[str, str]]:
    """The tokenizer, and the special tokens that its file names, by their roles."""
    try:
        if path.suffix == ".json":
            tokenizer = TokenizersBackend(tokenizer_file=str(path), clean_up_tokenization_spaces=False)
            model = spec_of(tokenizer)["model"]
            is_numbered = model.get("unk_id") is not None
            if unknown := model["vocab"][model["unk_id"]][0] if is_numbered else model.get("unk_token"):
                tokenizer.add_special_tokens({"unk_token": unknown})
            return tokenizer, {"unk": unknown or ""}
        if path.suffix != ".model":
            raise OSError("it does not end in .model or .json")
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ValueError(
            f"--tokenizer_name {path} is not a SentencePiece model or a tokenizer.json: {error}. Name one of those, "
            "or the folder of a saved tokenizer."
        ) from error
    ids = {role: getattr(pieces, f"{role}_id")() for role in ("pad", "bos", "eos", "unk")}
    named = {role: pieces.id_to_piece(index) for role, index in ids.items() if index >= 0}
    return TokenizersBackend.from_pretrained(str(path), clean_up_tokenization_spaces=False), named


def tokenizer_from_file(path: Path, layout: TokenLayout, config: Mapping[str, Any]) -> TokenizersBackend:
    """Its pieces keep their ids. The special tokens of `layout` that neither it nor `config` has come after them."""
    tokenizer, own = _open(path)
    vocab, tokens = tokenizer.get_vocab(), dict[str, str]()
    for role, default in layout.roles.items():
        # RoBERTa's CLS and SEP are its BOS and EOS.
        twins = [tokens[other] for other in tokens if layout.roles[other] == default]
        names = [*twins, own.get(role, ""), *_NAMES.get(role, ()), token_named_in(config, role, tokenizer) or ""]
        tokens[role] = next((name for name in names if name in vocab or name in twins), default)
    tokenizer.add_special_tokens(
        {f"{role}_token": AddedToken(name, lstrip=role == "mask", special=True) for role, name in tokens.items()}
    )
    layout.apply(tokenizer)
    if added := [name for name in dict.fromkeys(tokens.values()) if name not in vocab]:
        say(f"{path} lacks {' '.join(added)}, which the tokenizer gets after its own pieces.")
    return tokenizer
