"""Launch the node on a bag. Accepts spidermesh.launch.py's arguments, such as the topics."""

import os

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    IncludeLaunchDescription,
    OpaqueFunction,
)
from launch.conditions import IfCondition
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration, ThisLaunchFileDir

from spidermesh_ros.ros.dds import get_large_image_variables


def create_player(context: LaunchContext) -> list[ExecuteProcess]:
    """Return the `ros2 bag play` process for the arguments `bag` and `loop`."""
    command = ["ros2", "bag", "play", LaunchConfiguration("bag"), "--clock"]
    if IfCondition(LaunchConfiguration("loop")).evaluate(context):
        command.append("--loop")
    environment = get_large_image_variables(os.environ)
    return [ExecuteProcess(cmd=command, additional_env=environment, output="screen")]


def generate_launch_description() -> LaunchDescription:
    """Return the launch description of the node, on simulated time, and the bag player."""
    node = PythonLaunchDescriptionSource([ThisLaunchFileDir(), "/spidermesh.launch.py"])
    return LaunchDescription(
        [
            DeclareLaunchArgument("bag", description="The bag to play"),
            DeclareLaunchArgument("loop", default_value="true", description="Loop the bag"),
            IncludeLaunchDescription(node, launch_arguments=[("use_sim_time", "true")]),
            OpaqueFunction(function=create_player),
        ]
    )
