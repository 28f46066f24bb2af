"""Keeps a checkpoint that can be resumed from on the disk, through kills, signals and divergence."""
