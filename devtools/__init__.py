"""Generated inputs and harnesses that the tests and the scripts share. It is not installed."""
