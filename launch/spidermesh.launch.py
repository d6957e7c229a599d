"""Launch the segmentation node, and optionally RViz."""

import os

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.substitutions import FindPackageShare

from spidermesh_ros.ros.dds import get_large_image_variables

PACKAGE = "spidermesh_ros"
TOPICS = {
    "rgb": "rgb/image",
    "thermal": "thermal/image",
    "depth": "depth/image",
    "camera_info": "rgb/camera_info",
    "lidar": "lidar/points",
}
TF_TOPICS = {"tf": "/tf", "tf_static": "/tf_static"}
# Each of these arguments overrides the parameter file only if it is set. They are not imported from
# `Settings`, because the interpreter of `ros2 launch` may lack the node's dependencies.
PARAMETERS = {
    "model": (str, "A bundled model's name, or a model file"),
    "backend": (str, "auto, torch, openvino, onnxruntime or eager"),
    "device": (str, "auto, cpu, cuda or cuda:N"),
    "precision": (str, "auto, float32, bfloat16, float16 or int8"),
    "compile": (bool, "Use torch.compile on CUDA"),
    "input_height": (int, "Network input height; automatic if both are 0"),
    "input_width": (int, "Network input width; automatic if both are 0"),
    "threads": (int, "Maximum CPU threads for processing frames"),
    "registration": (str, "A registration file, a Kalibr camchain or 'aligned'"),
    "working_distance": (float, "Distance in metres at which a camchain's registration is exact"),
    "body_mask": (str, "A mask image, white where the RGB camera sees the robot"),
    "thermal_palette": (str, "auto, white_hot or black_hot"),
    "thermal_scaling": (str, "model, per_frame or fixed"),
    "thermal_low": (float, "Fixed range minimum, in camera units"),
    "thermal_high": (float, "Fixed range maximum, in camera units"),
    "thermal_min_span": (float, "Minimum per-frame range, in camera units"),
    "watch": (str, "Camera consistency monitor: act, warn or none"),
    "sync_policy": (str, "nearest, approximate or exact"),
    "slop": (float, "Maximum stamp difference within a pair, in seconds"),
    "thermal_offset": (float, "Seconds added to thermal stamps"),
    "timeout": (float, "Camera timeout in seconds"),
    "freeze_timeout": (float, "Seconds for which noisy frames may repeat"),
    "max_result_age": (float, "Maximum seconds from a frame's arrival to its outputs"),
    "max_rate": (float, "Maximum output rate in Hz"),
    "rgb_compressed": (bool, "Subscribe to the RGB /compressed topic"),
    "thermal_compressed": (bool, "Subscribe to the thermal /compressed topic"),
    "base_frame": (str, "TF frame of the scan and the objects"),
    "fixed_frame": (str, "Continuous TF frame that gives the robot's motion"),
    "rectification": (str, "Whether the RGB image is raw or rectified, or auto"),
    "camera_pose": (str, "x,y,z,roll,pitch,yaw of the RGB camera in base_frame, instead of TF"),
    "ground_z": (float, "Ground z in base_frame, in metres"),
    "drivable_classes": (str, "Comma-separated classes that are free ground"),
    "object_classes": (str, "Comma-separated classes that are objects"),
    "scan_min_range": (float, "Minimum scan range in metres"),
    "scan_max_range": (float, "Maximum scan range in metres"),
    "free_threshold": (float, "Probability of drivable_classes that free ground needs"),
    "max_slope": (float, "Steepest ground in lidar or depth, as rise over run"),
    "obstacle_min_height": (float, "Lowest lidar or depth obstacle, in metres"),
    "obstacle_max_height": (float, "The robot's clearance height, in metres"),
    "min_score": (float, "Minimum mean confidence of a published object"),
    "min_area": (int, "Minimum area of an object, in pixels at 640x480"),
    "steady": (bool, "Hold obstacles, and confirm new objects"),
    "organised_points": (bool, "Make ~/points organised"),
    "autostart": (bool, "Configure and activate without a lifecycle manager"),
    "use_sim_time": (bool, "Use the simulated time from /clock"),
}
CONFIG = [FindPackageShare(PACKAGE), "/config/"]


def create_nodes(context: LaunchContext) -> list[Node]:
    """Return the segmentation and RViz nodes, configured from the launch arguments."""
    overrides = {
        name: ParameterValue(LaunchConfiguration(name), value_type=value_type)
        for name, (value_type, _) in PARAMETERS.items()
        if LaunchConfiguration(name).perform(context)
    }
    tf_remappings = [(topic, LaunchConfiguration(name)) for name, topic in TF_TOPICS.items()]
    remappings = [(topic, LaunchConfiguration(name)) for name, topic in TOPICS.items()]
    common = {
        "namespace": LaunchConfiguration("namespace"),
        "additional_env": get_large_image_variables(os.environ),
    }
    return [
        Node(
            package=PACKAGE,
            executable="segmentation_node",
            name="spidermesh",
            output="screen",
            parameters=[LaunchConfiguration("params_file"), overrides],
            remappings=[*remappings, *tf_remappings],
            **common,
        ),
        Node(
            package="rviz2",
            executable="rviz2",
            arguments=["-d", [*CONFIG, "spidermesh.rviz"], "-f", LaunchConfiguration("frame")],
            parameters=[{"use_sim_time": overrides.get("use_sim_time", False)}],
            remappings=tf_remappings,
            condition=IfCondition(LaunchConfiguration("rviz")),
            **common,
        ),
    ]


def generate_launch_description() -> LaunchDescription:
    """Return the launch description, with all arguments declared."""
    arguments = [
        *((name, topic, f"The topic for {topic}") for name, topic in (TOPICS | TF_TOPICS).items()),
        *((name, "", description) for name, (_, description) in PARAMETERS.items()),
        ("namespace", "", "The node's namespace"),
        ("params_file", [*CONFIG, "spidermesh.yaml"], "A file with any of the node's parameters"),
        ("rviz", "false", "Also start RViz"),
        ("frame", "base_link", "RViz's fixed frame, which the scan, objects and clouds need"),
    ]
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, default, description in arguments
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=create_nodes)])
