"""What a model is asked to learn. Each objective is one file."""
