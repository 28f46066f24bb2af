"""
Records the reference logits of a tiny ProphetNet:

    pip install transformers==4.26.1 torch  # in an environment of its own
    python -m tests.fork.record_prophetnet_logits tests/fixtures/prophetnet_4_26_1_logits.json
"""

import json
import sys
from pathlib import Path

import torch

import transformers
from tests.models.prophetnet.prophetnet_helper import SOURCE, TARGET, make_model


@torch.no_grad()
def reference_outputs():
    outputs = make_model()(input_ids=torch.tensor(SOURCE), labels=torch.tensor(TARGET))
    return {key: outputs[key].double().numpy().round(6).tolist() for key in ("loss", "logits", "logits_ngram")}


if __name__ == "__main__":
    record = {"transformers": transformers.__version__, **reference_outputs()}
    Path(sys.argv[1]).write_text(json.dumps(record) + "\n", encoding="utf-8")
