"""Visualization of results. Every rendered image is uint8, in RGB channel order."""
