"""A pretrained T5 generates, and fine-tunes under LoRA, as it does on stock."""

import torch

from transformers.testing_utils import slow


PROGRAM = """
import sys, torch, peft, transformers as tf

name = "google-t5/t5-small"
tokenizer, model = tf.AutoTokenizer.from_pretrained(name), tf.AutoModelForSeq2SeqLM.from_pretrained(name)
pairs = [
    ("The house is small.", "Das Haus ist klein."),
    ("Good morning!", "Guten Morgen!"),
    ("We read a long book on the train.", "Wir lesen im Zug ein langes Buch."),
    ("Thank you.", "Danke."),
]
sources = [f"translate English to German: {source}" for source, _ in pairs]
prompts = tokenizer(sources[:2], padding=True, return_tensors="pt")


def generate(model):
    tf.set_seed(0)
    ways = [{}, {"num_beams": 2}, {"do_sample": True}]
    return [model.generate(**prompts, max_new_tokens=7, **way).tolist() for way in ways]


result = {"before": generate(model)}
result["text"] = tokenizer.decode(result["before"][0][0], skip_special_tokens=True)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_dropout=0.1))
args = tf.Seq2SeqTrainingArguments(
    sys.argv[1], max_steps=4, per_device_train_batch_size=2, learning_rate=1e-2, logging_steps=1, use_cpu=True
)
rows = [tokenizer(source, text_target=target) for source, (_, target) in zip(sources, pairs)]
trainer = tf.Seq2SeqTrainer(model, args, tf.DataCollatorForSeq2Seq(tokenizer, model), rows)
trainer.train()
result["losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
result["after"] = generate(model.eval())
result["is_fork"] = hasattr(tf, "DataCollatorForT5MLM")
torch.save((result, peft.get_peft_model_state_dict(model)), f"{sys.argv[1]}/result.pt")
"""


@slow
def test_generate_and_lora_give_stocks_results(run_stock, tmp_path, monkeypatch):
    # The same number of threads on both sides, since it decides the order of sums.
    run_stock(f"import torch; torch.set_num_threads({torch.get_num_threads()}){PROGRAM}", tmp_path / "stock")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "fork")])
    exec(PROGRAM, {})
    (stock, stock_adapter), (fork, adapter) = (torch.load(tmp_path / side / "result.pt") for side in ("stock", "fork"))

    assert (stock.pop("is_fork"), fork.pop("is_fork")) == (False, True)
    assert fork["text"] == "Das Haus ist klein."
    assert len(fork["losses"]) == 4 and all(weight.any() for weight in adapter.values())
    assert fork == stock
    torch.testing.assert_close(adapter, stock_adapter, rtol=0, atol=0)
