"""Fits a run to a time, and tells what it will take."""
