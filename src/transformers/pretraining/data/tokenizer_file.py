"""Makes a run's tokenizer from a bare SentencePiece model, which says nothing of what a model needs around a text."""

from pathlib import Path

import sentencepiece
from tokenizers import AddedToken

from ...data.byte_level_tokenizer_training import TokenLayout
from ...tokenization_utils_tokenizers import TokenizersBackend


# The usual names of the piece for each role. The first that the file has is taken.
_NAMES = {
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("<pad>", "[PAD]"),
    "bos": ("<s>", "<bos>"),
    "eos": ("</s>", "<eos>", "<|endoftext|>"),
}


def tokenizer_from_file(path: Path, layout: TokenLayout) -> tuple[TokenizersBackend, list[str]]:
    """Its pieces keep their ids. The special tokens of `layout` that it lacks come after them, and are returned too."""
    try:
        if path.suffix != ".model":
            raise OSError("it does not end in .model")
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"--tokenizer_name {path} is not a SentencePiece model: {error}. Name the .model file that SentencePiece "
            "wrote, or the folder of a saved tokenizer."
        ) from error
    tokenizer = TokenizersBackend.from_pretrained(str(path), clean_up_tokenization_spaces=False)
    vocab, tokens = tokenizer.get_vocab(), dict[str, str]()
    for role, default in layout.roles.items():
        # RoBERTa's CLS and SEP are its BOS and EOS.
        twins = [tokens[other] for other in tokens if layout.roles[other] == default]
        own = getattr(pieces, f"{role}_id", lambda: -1)()
        names = [*twins, *([pieces.id_to_piece(own)] if own >= 0 else []), *_NAMES.get(role, ())]
        tokens[role] = next((name for name in names if name in vocab or name in twins), default)
    tokenizer.add_special_tokens(
        {f"{role}_token": AddedToken(name, lstrip=role == "mask", special=True) for role, name in tokens.items()}
    )
    layout.apply(tokenizer)
    return tokenizer, [name for name in dict.fromkeys(tokens.values()) if name not in vocab]
