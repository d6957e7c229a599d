"""The demo: `runner` starts `player` and the node as subprocesses, and runs `viewer`."""
