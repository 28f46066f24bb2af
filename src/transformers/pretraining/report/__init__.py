"""What a person reads of a run: its log, plot and model card."""
