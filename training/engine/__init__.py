"""The training engine: the `loop`, its `trainer`, `losses`, `optimizers` and `checkpoints`."""
