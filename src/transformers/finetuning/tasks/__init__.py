"""A task as one model sees it: as text to write, as text to continue, or as classes to choose from."""
