"""The noise of denoising objectives, and the collators that add it."""
