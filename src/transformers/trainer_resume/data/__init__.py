"""Saves a run's position in its training data, and brings back the same batches from there on."""
