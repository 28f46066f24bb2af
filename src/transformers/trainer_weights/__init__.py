"""Loads a checkpoint's weights into the model that [`Trainer`] already has."""
