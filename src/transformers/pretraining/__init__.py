"""Pretraining an encoder-decoder in one call. `run` is the way in."""
