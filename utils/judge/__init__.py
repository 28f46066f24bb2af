"""Holds the fork and its exports to the tests and checks of a clone of upstream."""
