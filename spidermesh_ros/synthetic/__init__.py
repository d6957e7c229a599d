"""A synthetic street scene with exact labels, for the demo, training, checks and tests."""
