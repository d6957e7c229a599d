"""DDS settings as environment variables. Launch files import this, so it has no dependencies."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
_USER_VARIABLES = (*_PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS", "ROS_DISCOVERY_SERVER")
_USER_PROFILES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")


def get_large_image_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that select our Fast DDS profile, or none if the user has their own."""
    if any(environment.get(name) for name in _USER_VARIABLES) or any(
        Path(name).exists() for name in _USER_PROFILES
    ):
        return {}
    is_local = environment.get("ROS_LOCALHOST_ONLY") == "1" or (
        environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") in ("LOCALHOST", "OFF")
        and not environment.get("ROS_STATIC_PEERS")
    )
    name = "large_images_localhost.xml" if is_local else "large_images.xml"
    # Kilted (rclpy 9) brought Fast DDS 3, which has a new variable and warns about the old one.
    is_fast_dds_3 = int(metadata.version("rclpy").partition(".")[0]) >= 9
    return {_PROFILE_VARIABLES[is_fast_dds_3]: str(Path(__file__).with_name(name))}


def get_middleware_warning(environment: Mapping[str, str]) -> str | None:
    """Return a warning if `environment` selects rmw_zenoh, which ignores these settings."""
    if "zenoh" not in environment.get("RMW_IMPLEMENTATION", ""):
        return None
    return (
        "under rmw_zenoh, nodes discover each other only while a router runs (`ros2 run "
        "rmw_zenoh_cpp rmw_zenohd`); the Fast DDS profile and the restriction to localhost have no "
        "effect"
    )


def get_localhost_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that restrict DDS to localhost, for a process with `environment`."""
    local = {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
    }
    if environment.get("ROS_DISTRO") == "humble":  # later releases warn about this variable
        local["ROS_LOCALHOST_ONLY"] = "1"
    return local | get_large_image_variables({**environment, **local})
