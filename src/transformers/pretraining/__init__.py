"""Pretraining a language model in one call. `run` is the way in."""
