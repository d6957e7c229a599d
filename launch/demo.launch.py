"""Launch the node on the synthetic street. Accepts the arguments of spidermesh.launch.py."""

import os

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration, ThisLaunchFileDir
from launch_ros.actions import Node

from spidermesh_ros.ros.dds import get_large_image_variables
from spidermesh_ros.synthetic.canvas import CAMERA_POSE


def generate_launch_description() -> LaunchDescription:
    """Return the launch description of the node and the player."""
    node = PythonLaunchDescriptionSource([ThisLaunchFileDir(), "/spidermesh.launch.py"])
    player = Node(
        package="spidermesh_ros",
        executable="spidermesh",
        arguments=["play"],
        namespace=LaunchConfiguration("namespace"),
        additional_env=get_large_image_variables(os.environ),
        output="screen",
    )
    # A separate namespace keeps synthetic frames from reaching a robot's real node.
    namespace = DeclareLaunchArgument("namespace", default_value="demo")
    pose = DeclareLaunchArgument("camera_pose", default_value=",".join(map(str, CAMERA_POSE)))
    return LaunchDescription([namespace, pose, IncludeLaunchDescription(node), player])
