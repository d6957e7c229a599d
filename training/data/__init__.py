"""Stored datasets (`layouts`, `dataset`, `labels`) and the training `batches` built from them."""
