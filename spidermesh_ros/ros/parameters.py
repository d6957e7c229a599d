"""Declaration and validation of the settings as ROS parameters."""

from collections.abc import Iterable
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from spidermesh_ros.models.model_file import validate_model_header
from spidermesh_ros.sensors.camera_setup import BodyMask
from spidermesh_ros.sensors.registration import read_registration
from spidermesh_ros.settings import Settings


def apply_parameters(settings: Settings, parameters: Iterable[Parameter]) -> Settings:
    """Return `settings` with the changed `parameters`; raise a UserError if one is invalid.

    This blocks the camera callbacks, so the files that the parameters name get only a fast check.
    """
    values = {p.name: p.value for p in parameters if p.name in Settings.model_fields}
    changed = Settings.validate_values(dict(settings) | values, "parameter")
    if "model" in values:
        validate_model_header(changed.model)
    if "registration" in values:
        read_registration(changed.registration)
    if values.get("body_mask"):
        BodyMask(changed.body_mask)
    return changed


def declare_settings(node: Node) -> Settings:
    """Declare every setting on `node`, and return the validated initial values."""
    # rclpy has no public accessor for overrides that are not yet declared.
    overrides = {name: parameter.value for name, parameter in node._parameter_overrides.items()}
    for warning in Settings.find_misspelt_parameters(overrides):
        node.get_logger().warning(warning)
    values = {name: overrides[name] for name in overrides.keys() & Settings.model_fields}
    settings = Settings.validate_values(values, "parameter")
    schema = Settings.model_json_schema()["properties"]
    for name, value in settings:
        if isinstance(value, tuple):
            value = list(value) or ""  # an empty list has no type in ROS
        node.declare_parameter(name, value, _create_descriptor(schema[name]), ignore_override=True)
    return settings


def _create_descriptor(schema: dict[str, Any]) -> ParameterDescriptor:
    descriptor = ParameterDescriptor(
        description=schema["description"],
        additional_constraints=", ".join(schema.get("enum", ())),
        # Accept an integer for a float, as in `timeout:=1`, and a string for a list.
        dynamic_typing=schema["type"] in ("number", "array"),
    )
    if schema["type"] == "number":
        bounds = {"from_value": float(schema["minimum"]), "to_value": float(schema["maximum"])}
        descriptor.floating_point_range = [FloatingPointRange(**bounds)]
    elif schema["type"] == "integer":
        low, high = schema["minimum"], schema["maximum"]
        descriptor.integer_range = [IntegerRange(from_value=low, to_value=high)]
    return descriptor
