"""Stock loads what is pretrained or fine-tuned here, in every family, and computes the same."""

import json
import runpy
from pathlib import Path

import torch

from transformers import ByT5Tokenizer, finetune, pretrain


HELPER = runpy.run_path(str(Path(__file__).parents[1] / "pretraining/families_helper.py"))
TEXT = "A <mask> binds <extra_id_0> — naïvely. Árvíztűrő [MASK], and so on."
SCORE = """
import json, sys
import transformers

found = []
for folder, auto_class in json.loads(sys.argv[2]):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    ids = tokenizer(sys.argv[1], return_tensors="pt").input_ids
    model = getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=True)
    generated = model.generate(ids, max_new_tokens=2).tolist() if model.can_generate() else None
    labels = {"labels": ids} if model.config.is_encoder_decoder else {}
    found.append([ids.tolist(), generated, model(ids, **labels).logits[..., ::9].tolist()])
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
    objectives = dict(HELPER["each_family"](3))
    runs = {
        name: pretrain(**flags, **short, train_dataset=texts, objective=objectives.get(name), output_dir=name)
        for name, flags in models.items()
    }
    classes = {name: HELPER["auto_class_of"](name) for name in runs}
    rows = [{"input": text, "target": text.split()[2]} for text in texts[:20]]
    quick = {"max_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    for name in ("t5", "own", "llama", "bert"):
        answers = "classes" if name == "bert" else "text"
        runs[f"{name}-task"] = finetune(name, rows, **quick, answers=answers, output_dir=f"{name}-task")
        classes[f"{name}-task"] = "AutoModelForSequenceClassification" if name == "bert" else classes[name]
    Path("squared.py").unlink()
    found = json.loads(run_stock(SCORE, TEXT, json.dumps(list(classes.items()))))
    for (name, run), (stock_ids, generated, logits) in zip(runs.items(), found, strict=True):
        model, ids = run.model, run.tokenizer(TEXT, return_tensors="pt").input_ids
        assert ids.tolist() == stock_ids, name
        assert not model.can_generate() or model.generate(ids, max_new_tokens=2).tolist() == generated, name
        labels = {"labels": ids} if model.config.is_encoder_decoder else {}
        torch.testing.assert_close(model(ids, **labels).logits[..., ::9], torch.tensor(logits), msg=name)
