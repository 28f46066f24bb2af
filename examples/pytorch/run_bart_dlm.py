#!/usr/bin/env python
"""
Pretrain a BART or an mBART with text infilling and sentence shuffling.

With no arguments, this trains a tokenizer and a tiny BART on Python's documentation, offline. Commands written for
`run_bart_dlm_flax.py` work too. The manual is docs/source/en/pretraining_models.md.

`transformers pretrain --objective bart` is the same as this script, and so is `transformers.pretrain(objective="bart")`.
"""

import sys


if __name__ == "__main__":
    try:
        from transformers.pretraining.command_line import main
    except ImportError as error:
        sys.exit(f"{error}\nThe installed transformers cannot pretrain. Run `pip install -e .` in this checkout.")
    main(sys.argv[1:], objective="bart", output_dir="bart-dlm")
