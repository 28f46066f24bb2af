"""Fine-tuning a pretrained model on a labelled task, and comparing the results."""
