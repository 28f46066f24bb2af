"""A run's folder: its record, where a command goes on, and every change to its files."""
