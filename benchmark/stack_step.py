"""
A masked or a causal model's step under `pretrain`, beside stock's Trainer with DataCollatorForLanguageModeling.

Both have the config's own dropout and their own default optimizer. A step's time covers its batch and the optimizer.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

from common import hardware, stock_env


class Case(NamedTuple):
    model_type: str
    layers: int
    width: int
    vocabulary: int
    rows: int
    length: int


CASES = {
    "bert-4x256": Case("bert", 4, 256, 30000, 16, 128),
    "bert-6x768": Case("bert", 6, 768, 30000, 16, 128),
    "gpt2-4x256": Case("gpt2", 4, 256, 50257, 8, 512),
    "gpt2-6x768": Case("gpt2", 6, 768, 50257, 8, 256),
    **{f"big_bird-{length}": Case("big_bird", 4, 256, 30000, 1, length) for length in (1024, 4096)},
}
SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
WARM_UP = 1


def peak_bytes() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(case: Case, steps: int, folder: str) -> dict[str, Any]:
    import torch

    import transformers

    class Clock(transformers.TrainerCallback):
        ends: list[float] = []

        def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.ends.append(time.perf_counter())
            self.optimizer = args.optim.value

    words = [f"w{index}" for index in range(case.vocabulary - len(SPECIAL))]
    vocab = {piece: index for index, piece in enumerate([*SPECIAL.values(), *words])}
    tokenizer = transformers.BertTokenizer(vocab, eos_token="[SEP]")
    texts = [" ".join(random.choices(words, k=case.length - 2)) for _ in range(case.rows * (steps + WARM_UP + 2))]
    sizes = {"hidden_size": case.width, "num_hidden_layers": case.layers, "num_attention_heads": case.width // 64}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "vocab_size": case.vocabulary}
    config = transformers.AutoConfig.for_model(case.model_type, **sizes, **ids, intermediate_size=4 * case.width)
    flags: dict[str, Any] = {
        "output_dir": f"{folder}/run",
        "per_device_train_batch_size": case.rows,
        "max_steps": steps + WARM_UP,
    }
    flags |= {"save_strategy": "no", "bf16": torch.cuda.is_available()}
    is_masked, clock = case.model_type != "gpt2", Clock()
    model = (transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM).from_config(config)
    if hasattr(transformers, "pretrain"):
        flags |= {"max_seq_length": case.length, "cache_dir": folder, "max_eval_samples": 1}
        transformers.pretrain(model, tokenizer, texts[2:], texts[:2], callbacks=[clock], **flags)
    else:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked)
        rows = [{"input_ids": row} for row in tokenizer(texts)["input_ids"]]
        transformers.Trainer(model, transformers.TrainingArguments(**flags), collator, rows, callbacks=[clock]).train()
    times = [end - start for start, end in zip(clock.ends[WARM_UP - 1 :], clock.ends[WARM_UP:])]
    return {"times": times, "megabytes": peak_bytes() / 1e6, "optimizer": clock.optimizer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=4, help="Those that are timed in each turn.")
    parser.add_argument("--turns", type=int, default=1, help="How often the two take turns.")
    parser.add_argument("--measure", choices=CASES, help="Measure one case, in this process.")
    args = parser.parse_args()
    if args.measure:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(CASES[args.measure], args.steps, folder)))
        return

    def run(name: str, env: dict[str, str] | None) -> dict[str, Any]:
        # A process each, since the peak of one never falls.
        command = [sys.executable, __file__, f"--measure={name}", f"--steps={args.steps}"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    print(hardware(), end="\n\n")
    print("| Model | Batch | Stock, s | `pretrain`, s | Ratio | Stock, MB | `pretrain`, MB | Its optimizer |")
    print("|---" * 8 + "|")
    for name in args.cases:
        stock, fork = zip(*((run(name, stock_env()), run(name, None)) for _ in range(args.turns)))
        slow, fast = (statistics.median(time for turn in side for time in turn["times"]) for side in (stock, fork))
        memory = " | ".join(f"{max(turn['megabytes'] for turn in side):,.0f}" for side in (stock, fork))
        cells = f"{CASES[name].rows} × {CASES[name].length:,} | {slow:.2f} | {fast:.2f} | {slow / fast:.2f} | {memory}"
        print(f"| {name} | {cells} | `{fork[0]['optimizer']}` |", flush=True)


if __name__ == "__main__":
    main()
