"""Which tokenizer a run has, if it does not train one."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..models.auto.tokenization_auto import AutoTokenizer
from ..models.t5.tokenization_t5 import T5Tokenizer
from ..tokenization_utils_base import PreTrainedTokenizerBase
from .objectives.catalog import OBJECTIVES, with_needed_tokens
from .plan import Plan
from .record import RunRecord
from .report import say, warn
from .request import Request


def _set_language(tokenizer: Any, plan: Plan, is_new: bool) -> None:
    code, has_codes = plan.model.src_lang, hasattr(type(tokenizer), "src_lang")
    if code and not (has_codes and plan.objective.objective == "bart"):
        raise ValueError("--src_lang is for --objective bart with a tokenizer that has language codes. Drop it.")
    if code:
        if code not in tokenizer.get_vocab():
            raise ValueError(
                f"--src_lang {code} is none of the tokenizer's codes, which look like {tokenizer.src_lang}."
            )
        tokenizer.src_lang = tokenizer.init_kwargs["src_lang"] = code
    if not has_codes or plan.objective.objective != "bart":
        return
    # A tokenizer says English if nobody has told it anything.
    if is_new and not code and str(tokenizer.src_lang).startswith("en"):
        raise ValueError(
            f"Each row is marked with its language. Name that in --src_lang, even if it is {tokenizer.src_lang}."
        )
    if not code or len(plan.corpus.train_file or ()) > 1:
        warn(f"Every row is marked as {tokenizer.src_lang}, whatever its language. --src_lang chooses the code.")


def given_tokenizer(
    plan: Plan, request: Request, record: RunRecord, saved: str | None
) -> PreTrainedTokenizerBase | None:
    """The one that the run has `saved`, was passed or names, with the tokens that its objective needs."""
    flags, tokenizer = plan.model, request.tokenizer

    def load(source: str) -> PreTrainedTokenizerBase:
        hub = {"cache_dir": flags.cache_dir, "token": flags.token}
        return AutoTokenizer.from_pretrained(source, trust_remote_code=flags.trust_remote_code, **hub)

    kept = load(saved) if saved and Path(saved, "tokenizer_config.json").is_file() else None
    if tokenizer is None:
        if kept is None and "tokenizer" in record.objects:
            raise ValueError("The run was started with a `tokenizer` object, and has not saved it yet. Pass it again.")
        own = request.model.name_or_path if "pretrained_model" in request.objects else None
        source = flags.tokenizer_name or flags.model_name_or_path or own
        tokenizer = kept or (load(source) if source else None)
    if tokenizer is not None and tokenizer is not kept:
        if tokenizer.pad_token_id is None or tokenizer.eos_token_id is None:
            raise ValueError(
                "Pretraining needs a tokenizer with an `eos_token` and a `pad_token`. Set both, or name none, so that "
                "one is trained."
            )
        before, tokenizer = tokenizer, with_needed_tokens(asdict(plan.objective), tokenizer)
        if kept is not None and tokenizer.get_vocab() != kept.get_vocab():
            raise ValueError(f"`tokenizer` is not the one in {saved}, whose embeddings belong to that one.")
        if added := list(tokenizer.convert_ids_to_tokens(list(range(len(before), len(tokenizer))))):
            shown = added if len(added) < 5 else [added[0], "...", added[-1]]
            say(f"The tokenizer gets {len(added)} more token(s), which the objective needs: {' '.join(shown)}")
    _set_language(tokenizer, plan, is_new=kept is None)
    return tokenizer


def stand_in_tokenizer(plan: Plan) -> PreTrainedTokenizerBase | None:
    """Enough of the one that is yet to be trained to check the flags of one of the library's objectives with."""
    if plan.objective.objective not in OBJECTIVES:
        return None
    tokenizer = T5Tokenizer()
    tokenizer.add_tokens([text.partition(",")[0].strip() for text in plan.objective.denoisers or ()])
    return with_needed_tokens(asdict(plan.objective), tokenizer)
