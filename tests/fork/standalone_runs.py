"""
Runs the standalone T5 example once for each command line that it is given, all in one process.

A row's mask depends here on its length alone, so that runs which batch the same rows differently can be compared.
"""

import gc
import importlib.util
import sys
from pathlib import Path

import numpy as np


SCRIPT = Path(__file__).parents[2] / "examples/pytorch/language-modeling/run_t5_mlm.py"


def load_example():
    spec = importlib.util.spec_from_file_location("standalone_t5_mlm", SCRIPT)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    example = load_example()
    # Each `Trainer.train` collects garbage, which would go through all that has been imported.
    gc.freeze()
    draw = example.SpanCorruptionCollator.draw_masks
    example.SpanCorruptionCollator.draw_masks = lambda self, lengths, _: [
        draw(self, [length], np.random.default_rng(length))[0] for length in lengths
    ]
    for flags in sys.argv[1:]:
        sys.argv = [str(SCRIPT), *flags.split()]
        example.main()
