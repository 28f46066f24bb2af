"""Losses that are composed at random, in the places where scripts put them. Run it to save each one's step."""

import random
import sys

import torch
from torch.nn import functional as F

from tests.trainer.accumulation_helper import COUNT, Tagger, TaggerWithoutKwargs, cross_entropy, make_rows, one_step
from transformers import Trainer


# Each is the source of an expression in the logits `x`, the labels `y`, the weights `w` and the count `n`.
MEANS = ["ce(x, y)", "ce(x, y, label_smoothing=0.1)", "each(x, y).sum() / y.ne(-100).sum()"]
SUM = "ce(x, y, reduction='sum')"
REDUCTIONS = [
    *MEANS * 3,
    *[SUM] * 4,
    f"({SUM} / n)",
    "ce(x[:, :-1], y[:, 1:])",
    "ce(x[:, 0], y[:, 0])",
    "ce(x[:2], y[:2])",
    "F.mse_loss(x[..., 0], y.float().clamp(min=0))",
    "each(x, y).mean()",
    "each(x, y).sum()",
    "each(x, y).max()",
    "each(x, y).norm()",
    "each(x, y).sum(0).mean()",
    "each(x, y).mean(0).square().mean()",
    "each(x, y)[y != -100].mean()",
    "each(x, y)[x[..., 0] > 0].mean()",
    "(each(x, y) * len(y)).mean()",
    "(each(x, y) / each(x, y).sum().detach()).mean()",
    "(each(x, y) / y.ne(-100).sum()).sum()",
    "x.square().mean()",
    "w.square().mean()",
    "sum(ce(a, b) for a, b in zip(x, y))",
    "torch.stack([ce(a, b) for a, b in zip(x, y)]).sum()",
    "torch.stack([ce(x[i : i + 1], y[i : i + 1], reduction='sum') for i in range(len(y))]).mean()",
]
UNARY = [
    *["0.3 * {}", "{} / 3", "-{}", "{} + 1", "{}.float()", "{}.mean()", "{}.sum()", "{}[None].mean()"],
    *["{} * len(y)", "{} / len(y)", "{} * (1 / y.shape[0])", "{} * (0.1 * y.size(0))", "{} / y.numel()"],
    *["{} / y.size(1)", "{} / torch.tensor(len(y))", "{} / torch.ones(len(y)).sum()", "{} * w[0, 0].exp()"],
    *["{} / y.ne(-100).sum()", "{} * y.ne(-100).sum()", "{} / y.ne(-100).sum().item()", "{} / y.gt(0).sum().sqrt()"],
    *["{}.abs().sqrt()", "{} ** 2", "{}.abs().log1p()", "1 / {}", "{}.clamp(max=4.2)", "min({}, 4.2 + 0 * w.sum())"],
]
BINARY = [
    *["{} + {}"] * 3,
    *["{} - 0.5 * {}", "{} * {}", "{} / {}", "{} * {}.detach()", "{} / {}.item()", "torch.maximum({}, {})"],
    *["torch.stack([{}, {}]).mean()", "torch.stack([{}, {}]).sum()", "torch.stack([{}, {}]).prod()"],
]
PLACES = ("model", "model without kwargs", "subclass", "around super")
# These must be exact wherever they stand, or leaving every loss alone would pass.
KNOWN = [*MEANS, SUM, f"0.3 * {SUM}", f"{SUM} / len(y)", f"torch.stack([{MEANS[0]}, {MEANS[1]}]).mean() + w.norm()"]


def compose(draw, depth):
    if depth == 0:
        return f"({draw.choice(REDUCTIONS)})"
    pattern = draw.choice(draw.choice([UNARY, BINARY]))
    return f"({pattern.format(*(compose(draw, draw.randrange(depth)) for _ in range(pattern.count('{}'))))})"


def cases(seed=0, number=240):
    """Each is a loss, its place, and the size of a micro-batch."""
    draw = random.Random(seed)
    found = [(loss, place, 4) for loss in KNOWN for place in PLACES[:3]]
    found += [(f"({SUM}) * (1 / len(y))", place, 4) for place in PLACES[:3]]
    found += [(loss, "around super", 4) for loss in ("own", "0.3 * own", "own / steps", "own.sqrt()", "own * len(y)")]
    # In a batch of one row, many numbers are equal by chance.
    chance = ["ce(x[:, 0], y[:, 0])", "ce(x[:, :-1], y[:, 1:]) * len(y)", f"({SUM} + 1) / len(y)", f"{SUM} / len(y)"]
    found += [(loss, place, 1) for loss in chance for place in PLACES[:3]]
    for _ in range(number):
        loss, place = compose(draw, draw.randrange(4)), draw.choice(PLACES)
        if place == "around super":
            loss = draw.choice(UNARY + BINARY).format("own", loss)
        found.append((loss, place, draw.choice([1, 4, 4, 6])))
    return found


def step(loss, place, size):
    """The loss and gradient of one step over 14 rows, in batches of `size`."""
    code = compile(loss, "<loss>", "eval")

    def compute(x, y, kwargs, **names):
        def each(x, y):
            return cross_entropy(x, y, reduction="none").view(y.shape)

        names |= {"x": x, "y": y, "w": kwargs["weight"], "n": kwargs.get(COUNT)}
        if names["n"] is None:
            names["n"] = y.ne(-100).sum()
        # A copy, because Trainer multiplies it in place.
        return eval(code, {"torch": torch, "F": F, "ce": cross_entropy, "each": each, **names}).clone()

    class Subclass(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if place == "subclass":
                own, outputs = None, model(**inputs)
            else:
                own, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            kwargs = {"weight": model.layers[0].weight, COUNT: num_items_in_batch}
            steps = self.args.gradient_accumulation_steps
            return compute(outputs["logits"], inputs["labels"], kwargs, own=own, steps=steps)

    torch.manual_seed(0)
    is_in_model = place.startswith("model")
    model_class = TaggerWithoutKwargs if place == "model without kwargs" else Tagger
    model = model_class(compute if is_in_model else lambda x, y, _: cross_entropy(x, y))
    trainer_class = Trainer if is_in_model else Subclass
    return one_step(model, make_rows()[:14], size, -(-14 // size), trainer_class, evaluate=False)[:2]


if __name__ == "__main__":
    torch.save([(step(*case), step(*case[:2], 14)) for case in cases(*map(int, sys.argv[2:]))], sys.argv[1])
