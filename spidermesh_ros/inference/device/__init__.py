"""A whole frame on a GPU: the host's `plan`, and the device's input, network and output stages."""
