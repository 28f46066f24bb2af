"""What a run is asked to do, and the one plan that follows from it."""
