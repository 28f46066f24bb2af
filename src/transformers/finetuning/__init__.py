"""Fine-tuning a pretrained model on a labelled task. `run` is the way in."""
