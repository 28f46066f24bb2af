"""Several processes and nodes as one run."""
