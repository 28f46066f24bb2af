"""Which tokens of one tokenizer stand for each token of another."""

from typing import Any

from ...convert_slow_tokenizer import bytes_to_unicode
from ...data.corpus.tokenizing import special_token_ids
from ...data.denoising.collator_t5 import find_sentinel_ids
from ...data.token_texts import BYTE_PIECE, is_byte_level, spec_of, token_texts
from ..objectives.languages import language_codes


# For each role, those that can stand in for it, the best first.
_ROLES = {
    "unk": ("unk",),
    "mask": ("mask",),
    "pad": ("pad",),
    "cls": ("cls", "bos"),
    "bos": ("bos", "cls"),
    "sep": ("sep", "eos"),
    "eos": ("eos", "sep"),
}


def _stands_apart(text: bytes) -> bool:
    """WordPiece makes a word of each such character, so its token says nothing about the space before it."""
    character = text.decode(errors="ignore").strip()
    return len(character) == 1 and (not character.isalnum() or "\u3400" <= character <= "\u9fff")


class _Speller:
    """Splits any part of a word as `tokenizer` does."""

    def __init__(self, tokenizer: Any) -> None:
        spec, texts = spec_of(tokenizer), token_texts(tokenizer)
        self.style = spec["model"].get("type"), is_byte_level(spec)
        if self.style[0] == "WordPiece":
            # Those with the prefix are never used, so they have learned nothing.
            texts = {
                index: text[1:] if _stands_apart(text) else text
                for index, text in texts.items()
                if text.startswith(b" ") or not _stands_apart(text)
            }
        names = {index: piece for piece, index in tokenizer.get_vocab().items()}
        # A character's own piece wins over that of its byte.
        in_order = sorted(texts, key=lambda index: (not BYTE_PIECE.fullmatch(names[index]), -index))
        self.texts, self.ids = texts, {texts[index]: index for index in in_order}
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        self.letters = bytes_to_unicode()

    def _normalized(self, text: bytes) -> bytes:
        if not (self.backend and self.backend.normalizer and (word := text.decode(errors="ignore").strip())):
            return text
        spelled = self.backend.normalizer.normalize_str(word).replace("▁", " ").strip()
        return text.replace(word.encode(), spelled.encode())

    def _longest_first(self, text: bytes) -> list[int]:
        ids = []
        while text:
            end = next((end for end in range(len(text), 1, -1) if text[:end] in self.ids), 1)
            ids += [self.ids[text[:end]]] if text[:end] in self.ids else []
            text = text[end:]
        return ids

    def __call__(self, text: bytes) -> list[int]:
        """Characters that it does not know are left out. If they are all there is, so is the space before them."""
        if text in self.ids:
            return [self.ids[text]]
        text, (algorithm, has_bytes) = self._normalized(text), self.style
        if self.backend is None or algorithm not in ("Unigram", "BPE"):
            ids = self._longest_first(text)
        else:
            word = (
                "".join(map(self.letters.get, text)) if has_bytes else text.decode(errors="ignore").replace(" ", "▁")
            )
            ids = [token.id for token in self.backend.model.tokenize(word) if token.id in self.texts]
        return ids if not text.strip() or any(self.texts[index].strip() for index in ids) else []


def _special_counterparts(old: Any, new: Any) -> dict[int, list[int]]:
    before, now, special = old.get_vocab(), new.get_vocab(), special_token_ids(new)
    # A new language starts from all the others.
    found = {now[code]: [before[each] for each in language_codes(old)] for code in language_codes(new)}
    found |= {index: [before[name]] for name, index in now.items() if index in special and name in before}
    found |= {index: [former] for index, former in zip(find_sentinel_ids(new), find_sentinel_ids(old))}
    for role, others in _ROLES.items():
        index, ids = getattr(new, f"{role}_token_id"), (getattr(old, f"{other}_token_id") for other in others)
        if index is not None and (former := next((each for each in ids if each is not None), None)) is not None:
            found[index] = [former]
    return found


def keeps_ids(old: Any, new: Any) -> bool:
    """Whether each of the old ids means the same in `new`."""
    return old.get_vocab().items() <= new.get_vocab().items()


def moved_ids(old: Any, new: Any) -> dict[int, int]:
    """The new id of each old one that has the same role there, or else the same name."""
    now = new.get_vocab()
    moved = {index: now[name] for name, index in old.get_vocab().items() if name in now}
    pairs = ((getattr(old, f"{role}_token_id"), getattr(new, f"{role}_token_id")) for role in _ROLES)
    return moved | {former: index for former, index in pairs if None not in (former, index)}


def old_spellings(old: Any, new: Any) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that mean the same. There are none if `old` could not spell it."""
    spell, own, before, now = _Speller(old), _Speller(new), old.get_vocab(), new.get_vocab()
    is_alike = spell.style == own.style
    found = {index: [before[name]] for name, index in now.items() if is_alike and name in before}
    found |= {index: spell(text) for index, text in own.texts.items() if index not in found}
    found |= _special_counterparts(old, new)
    if keeps_ids(old, new):
        found |= {index: [index] for index in before.values()}
    return [found.get(index, []) for index in range(max(now.values()) + 1)]
