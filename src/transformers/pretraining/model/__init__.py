"""Builds the model that the settings describe."""
