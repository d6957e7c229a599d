"""Scene geometry from label images, without ROS.

`surroundings` is the entry point: it computes a frame's laser scan (`scan`), its objects
(`detection`, `tracking`) and its labelled lidar points (`lidar`). `point_cloud` labels the points
of a depth image, and `transforms` replaces tf2. The `pipeline` package converts the results to the
messages of the node and of `bag segment`.
"""
