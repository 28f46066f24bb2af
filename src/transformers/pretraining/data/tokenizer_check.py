"""Says how well a run's tokenizer suits each source, and stops a run that would lose its text."""

import math

from ...data.corpus.sampling import sample_documents
from ...data.tokenizer_fit import TokenizerFit, measure_tokenizer_fit
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..console import say
from .run_corpus import RunCorpus


_FIT_CHARACTERS = 100_000


def _advice(run: RunCorpus, fit: TokenizerFit) -> str:
    flags = run.settings.model
    accept = f"To train without those characters, pass --max_lost_share {math.ceil(100 * fit.lost_share) / 100:g}."
    if run.job.start.saved:
        return (
            "A resume keeps its tokenizer. Start a new run from these weights, with --model_name_or_path and "
            f"--extend_tokenizer or --replace_tokenizer. {accept}"
        )
    if flags.extend_tokenizer:
        return f"Raise --extend_tokenizer or, if its normalizer drops them, use --replace_tokenizer instead. {accept}"
    if run.settings.has_weights and not flags.replace_tokenizer:
        return f"Add them with --extend_tokenizer 4000, or train a new one with --replace_tokenizer 16000. {accept}"
    if flags.tokenizer_name or "tokenizer" in run.settings.objects:
        return f"Add them with --extend_tokenizer 4000, or name no tokenizer, so that one is trained. {accept}"
    return f"Pass --lossless_tokenizer. {accept}"


def check_fit(run: RunCorpus, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[float]]:
    """Returns the shares of each source's characters and spaces that are lost."""
    trains, most = run.job.start.trains, run.settings.model.max_lost_share
    sources = run.splits.sources(split := "train" if trains else "validation")
    named = {each.name: each.texts for each in sources} if len(sources) > 1 else {"": getattr(run.splits, split)}
    # One with a weight of 0 is only scored.
    untrained = {each.name for each, weight in zip(sources, run.settings.corpus.source_weights or ()) if not weight}
    lost = {}
    for name, texts in named.items():
        sample = run.sample(texts, _FIT_CHARACTERS)
        # One source among several may have no text, or none that the transform keeps.
        if len(named) > 1 and not sample_documents(sample, 1):
            continue
        fit = measure_tokenizer_fit(tokenizer, sample, name=name or "the corpus")
        say(fit.summary(name))
        if trains and name not in untrained and fit.lost_share > most:
            raise ValueError(
                f"On {name or 'this corpus'} the tokenizer {fit.loss}. The limit is {most:.1%}. {_advice(run, fit)}"
            )
        lost[name] = [fit.lost_share, fit.lost_space_share]
    return lost
