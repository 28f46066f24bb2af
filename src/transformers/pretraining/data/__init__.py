"""From the corpus to each step's batches, which are the same on any hardware."""
