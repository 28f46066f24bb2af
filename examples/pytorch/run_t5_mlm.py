#!/usr/bin/env python
"""
Pretrain a T5, mT5, umT5 or ByT5 with span corruption.

With no arguments, this trains a tokenizer and a tiny T5 on Python's documentation, offline, in under three minutes.
Commands written for `run_t5_mlm_flax.py` work too. The manual is docs/source/en/t5_from_flax.md.

`transformers pretrain` is the same as this script. To change more than a flag can, start from the call behind both:

    run = transformers.pretrain(model=MyT5, transform=phonemize, train_file="corpus/", max_steps=10_000)
"""

import sys


def main() -> None:
    try:
        from transformers.pretraining.command_line import main as pretrain_as_flags_say
    except ImportError as error:
        sys.exit(
            f"{error}\nThe installed transformers lacks the T5 pretraining code; an upgrade may have replaced it. "
            "Run `pip install -e .` in the checkout that this script came from."
        )
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to continue.", file=sys.stderr)
        sys.exit(130)
    pretrain_as_flags_say(sys.argv[1:])


if __name__ == "__main__":
    main()
