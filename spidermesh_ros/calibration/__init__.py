"""Estimation of the thermal-to-RGB registration. This package imports neither ROS nor torch."""
