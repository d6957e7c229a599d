"""Implementations of the commands `predict`, `bench` and `doctor`."""
