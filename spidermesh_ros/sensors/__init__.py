"""Conversion of camera data to registered RGB-thermal array pairs, without ROS or torch."""
