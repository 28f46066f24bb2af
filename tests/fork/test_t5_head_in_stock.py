"""T5 checkpoints, tied or not, mean the same here and in stock."""

import torch

from tests.models.t5.test_t5_output_head import FAMILY, family_model, outputs_of
from transformers import AutoModelForSeq2SeqLM


IN_STOCK = """
import pathlib, sys, torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

torch.set_grad_enabled(False)
inputs, labels = torch.randint(2, 384, (2, 8, 16), generator=torch.Generator().manual_seed(0))
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    loaded = AutoModelForSeq2SeqLM.from_pretrained(folder)
    new = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    for name, model in {"loaded": loaded, "new": new}.items():
        model.save_pretrained(folder / name)
        logits = model(input_ids=inputs, labels=labels).logits
        torch.save((logits, model.lm_head.weight is model.shared.weight), folder / name / "seen.pt")
"""


def test_checkpoints_pass_both_ways(run_stock, tmp_path):
    ours = {
        f"{kind}-{tied}": family_model(kind, tie_word_embeddings=tied) for kind in FAMILY for tied in (False, True)
    }
    for name, model in ours.items():
        model.save_pretrained(tmp_path / "models" / name)
    run_stock(IN_STOCK, str(tmp_path / "models"))

    for name, model in ours.items():
        folder = tmp_path / "models" / name
        for theirs, here in [
            ("loaded", model),
            ("loaded", AutoModelForSeq2SeqLM.from_pretrained(folder / "loaded")),
            ("new", AutoModelForSeq2SeqLM.from_pretrained(folder / "new")),
        ]:
            logits, tied = torch.load(folder / theirs / "seen.pt")
            torch.testing.assert_close(outputs_of(here).logits, logits, msg=name)
            assert (here.lm_head.weight is here.shared.weight) == tied, name
