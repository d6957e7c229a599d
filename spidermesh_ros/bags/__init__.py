"""Recorded bags, without ROS.

`reader` and `topics` open a bag, `replay` pairs its frames as the node would, and `segment` runs
the frame pipeline on the pairs and stores its outputs through `writer`.
"""
