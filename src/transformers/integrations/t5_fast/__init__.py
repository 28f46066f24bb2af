"""An opt-in fast training step for T5, mT5 and umT5. `step` is the way in."""
