"""The ROS-free frame pipeline that the node and `bag segment` share.

`frame_pipeline` leads from a pair to image messages and a status, and `geometry_stage` from the
result to the scan, objects and clouds. An adapter supplies the message factory, the threads, and
the publishers or the bag writer.
"""
