"""Teacher models: large, slow networks that create pseudo-labels for training a small one."""
