"""Stock loads what is pretrained or fine-tuned here, in every family, and computes the same."""

import json
import runpy
from pathlib import Path

import torch

from transformers import ByT5Tokenizer, finetune, pretrain


HELPER = runpy.run_path(str(Path(__file__).parents[1] / "pretraining/families_helper.py"))
TEXT = "A <mask> binds <extra_id_0> — naïvely."
SCORE = """
import json, sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

found = []
for folder in sys.argv[2:]:
    ids = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(sys.argv[1], return_tensors="pt").input_ids
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=True)
    generated = model.generate(ids, max_new_tokens=2)
    found.append([ids.tolist(), generated.tolist(), model(ids, labels=ids).logits[0, :, ::9].tolist()])
print(json.dumps(found))
"""
OWN = """
from transformers import MT5ForConditionalGeneration

class Squared(MT5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.block[0].layer[1].DenseReluDense.act.register_forward_hook(lambda _, __, out: out.square())
"""


def test_stock_gives_the_same_tokens_and_logits(tmp_path, run_stock, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ByT5Tokenizer().save_pretrained("bytes")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", tmp_path / "home")
    monkeypatch.syspath_prepend(tmp_path)
    Path("squared.py").write_text(OWN, encoding="utf-8")
    models = HELPER["FAMILIES"] | {"own": HELPER["FAMILIES"]["mt5"] | {"model_class": "squared:Squared"}}
    texts = [f"Text number {number} binds {number * 7} names." for number in range(200)]
    short = {"max_steps": 2, "max_seq_length": 32, "max_eval_samples": 2, "save_strategy": "no", "use_cpu": True}
    runs = {
        name: pretrain(
            **flags, **short, train_dataset=texts, objective=HELPER["OBJECTIVES"][index % 4], output_dir=name
        )
        for index, (name, flags) in enumerate(models.items(), 3)
    }
    rows = [{"input": text, "target": text.split()[2]} for text in texts[:20]]
    for name in ("t5", "own"):
        quick = {"max_steps": 2, "learning_rate": 0.01, "use_cpu": True}
        runs[f"{name}-task"] = finetune(name, rows, **quick, output_dir=f"{name}-task")
    Path("squared.py").unlink()
    found = json.loads(run_stock(SCORE, TEXT, *(run.output_dir for run in runs.values())))
    for (name, run), (stock_ids, generated, logits) in zip(runs.items(), found, strict=True):
        ids = run.tokenizer(TEXT, return_tensors="pt").input_ids
        assert (ids.tolist(), run.model.generate(ids, max_new_tokens=2).tolist()) == (stock_ids, generated), name
        torch.testing.assert_close(run.model(ids, labels=ids).logits[0, :, ::9], torch.tensor(logits), msg=name)
