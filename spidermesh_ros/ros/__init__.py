"""The ROS 2 node: an adapter from DDS topics, parameters and the lifecycle to `pipeline`."""
