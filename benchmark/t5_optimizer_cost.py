"""
What the optimizer and the fast step add to a CPU's training step. The contenders take turns, in one process.

To hold a newer x86 processor to AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import time
from statistics import median

import torch
from common import hardware
from t5_step import LABEL_LENGTHS, MODELS

from transformers import Muon, RMSScaledAdamW, T5Config, T5ForConditionalGeneration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="t5-v1.1-small")
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--input_length", type=int, choices=LABEL_LENGTHS, default=512)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(**MODELS[args.model], dropout_rate=0.0, decoder_start_token_id=0))
    lengths = args.input_length, LABEL_LENGTHS[args.input_length]
    inputs, labels = (torch.randint(2, model.config.vocab_size, (args.batch_size, length)) for length in lengths)
    weights, matrices = list(model.parameters()), Muon.hidden_matrices(model)
    adamw = RMSScaledAdamW(weights, lr=1e-4)
    contenders = {
        "Ordinary step, `adamw_rms`": adamw,
        "Fast step, `adamw_rms`": adamw,
        "Fast step, Muon with Newton-Schulz": Muon(weights, matrices, lr=1e-4, scale_parameter=True),
        "Fast step, Muon with Halley": Muon(weights, matrices, lr=1e-4, scale_parameter=True, halley=True),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(1 + args.turns):
        for name, optimizer in contenders.items():
            (model.enable_fast_training if name.startswith("Fast") else model.disable_fast_training)()
            start = time.perf_counter()
            model(input_ids=inputs, labels=labels).loss.backward()
            middle = time.perf_counter()
            optimizer.step()
            optimizer.zero_grad()
            times[name].append((middle - start, time.perf_counter() - middle))
    print(f"{hardware()}, {torch.backends.cpu.get_cpu_capability()}\n| | The model | The optimizer |\n|---|---|---|")
    for name, (_, *timed) in times.items():
        print(f"| {name} | {' | '.join(f'{median(each):.2f} s' for each in zip(*timed))} |")


if __name__ == "__main__":
    main()
