"""The Trainer, its evaluation and its step."""
