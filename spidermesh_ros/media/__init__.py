"""Image and video file I/O and pixel format conversion, without ROS or torch."""
