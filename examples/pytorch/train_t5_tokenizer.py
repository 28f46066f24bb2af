#!/usr/bin/env python
"""
Train a T5 tokenizer on any corpus that run_t5_mlm.py reads, and report how it fares on held-out text.

    python examples/pytorch/train_t5_tokenizer.py --train_file corpus/ --vocab_size 32100 --output_dir my-tokenizer
"""

import os
from dataclasses import dataclass, field
from itertools import islice

from transformers import CorpusArguments, HfArgumentParser, load_text_corpus, measure_tokenizer_fit, train_t5_tokenizer
from transformers.data.corpus.mixing import sample_corpus
from transformers.data.t5_tokenizer_training import CHARACTERS_PER_ID


PACKING_FLAGS = ("max_train_samples", "max_eval_samples", "shuffle_buffer_size")


@dataclass
class TokenizerArguments:
    output_dir: str = field(default="t5-tokenizer", metadata={"help": "Where to save the tokenizer."})
    overwrite_output_dir: bool = field(default=False, metadata={"help": "Replace a tokenizer that is already there."})
    vocab_size: int = field(default=32100, metadata={"help": "The number of ids, sentinels included."})
    extra_ids: int = field(default=100, metadata={"help": "The number of sentinels."})
    max_characters: int = field(default=30_000_000, metadata={"help": "Sample a larger corpus down to this size."})
    lossless_tokenizer: bool = field(default=False, metadata={"help": "Give back any text exactly, as code needs."})
    special_tokens: list[str] = field(default_factory=list, metadata={"help": "Tokens that are never split."})
    cache_dir: str | None = field(default=None, metadata={"help": "Where to keep downloads and prepared text."})
    token: str | None = field(default=None, metadata={"help": "The Hub token, for a private dataset."})


def main(argv: list[str] | None = None) -> None:
    parser = HfArgumentParser([CorpusArguments, TokenizerArguments], description=__doc__)  # type: ignore[list-item]
    corpus_args, args = parser.parse_args_into_dataclasses(argv)
    for flag in PACKING_FLAGS:
        if getattr(corpus_args, flag) is not None:
            parser.error(f"--{flag} counts packed sequences, and this script packs none. Use --max_characters.")
    if os.path.exists(os.path.join(args.output_dir, "tokenizer_config.json")) and not args.overwrite_output_dir:
        parser.error(
            f"{args.output_dir} already holds a tokenizer. Pass another --output_dir, or --overwrite_output_dir."
        )
    # A folder that cannot be made should stop the script before the training rather than after it.
    os.makedirs(args.output_dir, exist_ok=True)

    corpus_args.keep_indentation |= args.lossless_tokenizer and corpus_args.can_keep_indentation
    corpus = load_text_corpus(corpus_args, cache_dir=args.cache_dir, token=args.token)
    print(f"{corpus.summary()}\nTraining a tokenizer on {corpus.name}")
    texts = corpus.train
    if corpus_args.is_mixture:
        texts = sample_corpus(corpus, args.max_characters, CHARACTERS_PER_ID * args.vocab_size)
    tokenizer = train_t5_tokenizer(
        texts, args.vocab_size, args.extra_ids, args.max_characters, args.lossless_tokenizer, args.special_tokens
    )
    tokenizer.save_pretrained(args.output_dir)
    print(f"Saved {len(tokenizer):,} ids to {args.output_dir}. Use them with --tokenizer_name {args.output_dir}")
    for source in corpus.sources("validation"):
        if list(islice(source.texts, 1)):
            print(measure_tokenizer_fit(tokenizer, source.texts, name=source.name).summary(source.name))


if __name__ == "__main__":
    main()
