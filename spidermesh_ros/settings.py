"""The node's parameters, from which the commands also derive their options."""

import difflib
import logging
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.utils.schema import Schema, read_yaml

_LOGGER = logging.getLogger(__name__)

_MIN_RATE = 0.001
_LIMIT = 1e10
_GEOMETRY = GeometrySettings()
# Changing any of these parameters reloads the model.
MODEL_SETTINGS = (
    "model", "backend", "device", "precision", "threads", "input_height", "input_width",
    "registration", "thermal_scaling", "thermal_low", "thermal_high", "thermal_min_span",
    "thermal_palette", "body_mask", "working_distance", "compile",
)  # fmt: skip
# These parameters determine the subscriptions, so they can change only while the node is inactive.
FIXED_WHILE_ACTIVE = ("sync_policy", "rgb_compressed", "thermal_compressed")


def _make_field(
    default: Any, description: str, low: float | None = None, high: float | None = None
) -> Any:
    return Field(default, description=description, ge=low, le=high)


class Settings(Schema):
    """The validated node parameters. The field descriptions are also the commands' help texts."""

    model: str = _make_field(DEFAULT_MODEL, "A bundled model's name, or the path of a model file")
    backend: Literal["auto", "torch", "openvino", "onnxruntime", "eager"] = _make_field(
        "auto", "Inference back end: auto, torch, openvino, onnxruntime or eager"
    )
    device: str = _make_field("auto", "auto, cpu, cuda or cuda:N")
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = _make_field(
        "auto", "float32, bfloat16, float16, int8, or auto: the fastest that keeps the accuracy"
    )
    compile: bool = _make_field(False, "Use torch.compile on CUDA: faster frames, slower loading")
    threads: int = _make_field(0, "Maximum CPU threads for processing frames; 0 uses all", 0, 1024)
    input_height: int = _make_field(0, "Network input height; automatic if both are 0", 0, 4096)
    input_width: int = _make_field(0, "Network input width; automatic if both are 0", 0, 4096)
    registration: str = _make_field(
        "", "A registration file, a Kalibr camchain or 'aligned'; empty fuses equal sizes only"
    )
    working_distance: float = _make_field(
        10.0, "Distance in metres at which a camchain's registration is exact", 0.01, 10_000
    )
    body_mask: str = _make_field("", "A mask image, white where the RGB camera sees the robot")
    watch: Literal["act", "warn", "none"] = _make_field(
        "act", "Camera consistency monitor: act (correct or exclude a camera), warn or none"
    )
    thermal_palette: Literal["auto", "white_hot", "black_hot"] = _make_field(
        "auto", "white_hot, black_hot, or auto: assume white-hot and monitor the polarity"
    )
    thermal_scaling: Literal["model", "per_frame", "fixed"] = _make_field(
        "model", "Thermal intensity scaling: model, per_frame or fixed"
    )
    thermal_low: float = _make_field(0.0, "Fixed range minimum, camera units", -_LIMIT, _LIMIT)
    thermal_high: float = _make_field(0.0, "Fixed range maximum, camera units", -_LIMIT, _LIMIT)
    thermal_min_span: float = _make_field(
        0.0, "Minimum per-frame range, in camera units; 0 keeps the model's", 0, _LIMIT
    )
    slop: float = _make_field(0.05, "Maximum stamp difference within a pair, in seconds", 0, 10)
    thermal_offset: float = _make_field(0.0, "Seconds added to thermal stamps", -_LIMIT, _LIMIT)
    timeout: float = _make_field(
        0.0, "Camera timeout in seconds; 0 is the longer of 0.3 s and 4 frame periods", 0, 60
    )
    freeze_timeout: float = _make_field(
        1.0, "Seconds for which noisy frames may repeat; 0 accepts a still image", 0, 3600
    )
    max_result_age: float = _make_field(
        1.0, "Maximum seconds from a frame's arrival to its outputs; 0 is no limit", 0, 3600
    )
    max_rate: float = _make_field(0.0, "Maximum output rate in Hz; 0 is no limit", 0, 1000)
    sync_policy: Literal["nearest", "approximate", "exact"] = _make_field(
        "nearest", "Frame synchronization: nearest, or message_filters' approximate or exact"
    )
    rgb_compressed: bool = _make_field(False, "Subscribe to the RGB /compressed topic")
    thermal_compressed: bool = _make_field(False, "Subscribe to the thermal /compressed topic")
    autostart: bool = _make_field(True, "Configure and activate without a lifecycle manager")
    base_frame: str = _make_field(_GEOMETRY.base_frame, "TF frame of the scan and the objects")
    fixed_frame: str = _make_field(
        _GEOMETRY.fixed_frame, "Continuous TF frame that gives the robot's motion"
    )
    camera_pose: tuple[float, ...] = _make_field(
        _GEOMETRY.camera_pose,
        "The RGB camera's x, y, z, roll, pitch, yaw in base_frame, in metres and radians; "
        "empty takes it from TF",
    )
    rectification: Literal["auto", "raw", "rectified"] = _make_field(
        "auto", "Whether the RGB image is raw or rectified; auto goes by the topic's name"
    )
    ground_z: float = _make_field(
        _GEOMETRY.ground_z, "Ground z in base_frame, metres; 0 uses TF's base_footprint", -100, 100
    )
    drivable_classes: tuple[str, ...] = _make_field(
        _GEOMETRY.drivable_classes, "The classes that are free ground in the scan"
    )
    object_classes: tuple[str, ...] = _make_field(
        _GEOMETRY.object_classes, "The classes whose connected components are objects"
    )
    scan_min_range: float = _make_field(
        _GEOMETRY.scan_min_range, "Minimum scan range in metres", 0, 200
    )
    scan_max_range: float = _make_field(
        _GEOMETRY.scan_max_range, "Maximum scan range in metres; assumes flat ground", 0.1, 200
    )
    free_threshold: float = _make_field(
        _GEOMETRY.free_threshold, "Probability of drivable_classes that free ground needs", 0, 0.999
    )
    min_score: float = _make_field(
        _GEOMETRY.min_score, "Minimum mean confidence of a published object", 0, 1
    )
    max_slope: float = _make_field(
        _GEOMETRY.max_slope, "Steepest ground in lidar or depth, as rise over run", 0, 2
    )
    obstacle_min_height: float = _make_field(
        _GEOMETRY.obstacle_min_height, "Lowest lidar or depth obstacle, in metres", 0.01, 10
    )
    obstacle_max_height: float = _make_field(
        _GEOMETRY.obstacle_max_height, "The robot's clearance height, in metres", 0.01, 100
    )
    min_area: int = _make_field(
        _GEOMETRY.min_area, "Minimum area of an object, in pixels at 640x480", 0, 100_000
    )
    steady: bool = _make_field(_GEOMETRY.steady, "Hold obstacles, and confirm new objects")
    organised_points: bool = _make_field(False, "Make ~/points organised: one point per pixel")

    @field_validator("camera_pose", "drivable_classes", "object_classes", mode="before")
    @classmethod
    def _parse_list(cls, value: Any, info: ValidationInfo) -> Any:
        """Split a comma-separated string, since ROS rejects the mixed types of [0, 1.3]."""
        if isinstance(value, str):
            text = value.strip("[] ")
            is_pose = info.field_name == "camera_pose"
            parts = text.replace(",", " ").split() if is_pose else text.split(",")
            return [part.strip() for part in parts if part.strip()]
        return () if value is None else list(value) if isinstance(value, array) else value

    @model_validator(mode="after")
    def _validate_fields(self) -> "Settings":
        if self.thermal_scaling == "fixed" and self.thermal_low >= self.thermal_high:
            raise ValueError("thermal_scaling 'fixed' needs thermal_low below thermal_high")
        if 0 < self.max_rate < _MIN_RATE:
            raise ValueError(f"max_rate must be 0, for no limit, or at least {_MIN_RATE}")
        if len(self.camera_pose) not in (0, 6):
            raise ValueError("camera_pose must be six numbers: x, y, z, roll, pitch and yaw")
        if self.obstacle_min_height >= self.obstacle_max_height:
            raise ValueError("obstacle_min_height must be below obstacle_max_height")
        if not self.base_frame:
            raise ValueError("base_frame must name a frame, such as base_link")
        return self

    @property
    def geometry(self) -> GeometrySettings:
        """The subset of parameters that configures the scan and the objects."""
        return GeometrySettings(*(getattr(self, name) for name in GeometrySettings._fields))

    @property
    def thermal_changes(self) -> dict[str, Any]:
        """The overrides of the model file's thermal handling."""
        thermal: dict[str, Any] = {}
        if self._is_fixed:
            thermal["fixed_range"] = self.thermal_low, self.thermal_high
        elif self.thermal_scaling == "per_frame" or self.thermal_min_span:
            thermal["fixed_range"] = None
        if self.thermal_min_span:
            thermal["min_span"] = self.thermal_min_span
        return thermal

    @property
    def _is_fixed(self) -> bool:
        return self.thermal_scaling != "per_frame" and self.thermal_low < self.thermal_high

    @property
    def thermal_conflict(self) -> str | None:
        """A description of contradictory thermal parameters, or None.

        This is not a validation error, because `ros2 param set` changes one parameter at a time.
        """
        if self._is_fixed and self.thermal_min_span:
            return "thermal_min_span cannot apply with a fixed range; remove one of them"
        if not self._is_fixed and (self.thermal_low or self.thermal_high):
            return (
                "thermal_low and thermal_high cannot apply: the first must be below the second, "
                "and thermal_scaling must not be per_frame"
            )
        return None

    @property
    def camera_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `open_camera_setup`, other than the registration itself."""
        return self.model_dump(include={"thermal_palette", "body_mask", "working_distance"})

    def get_segmenter_arguments(self, **overrides: Any) -> dict[str, Any]:
        """Return the keyword arguments of `Segmenter.load`, updated with `overrides`.

        Overriding `registration` also omits `camera_arguments`: it is meant for stored
        frames, to which the palette and the body mask have already been applied.
        """
        return {
            "model": self.model,
            "backend": self.backend,
            "device": self.device,
            "precision": self.precision,
            "compile": self.compile,
            "threads": self.threads,
            "input_size": (self.input_height, self.input_width),
            "registration": self.registration,
            "thermal": self.thermal_changes,
            **({} if "registration" in overrides else self.camera_arguments),
            **overrides,
        }

    @classmethod
    def find_misspelt_parameters(cls, names: Iterable[str]) -> Iterator[str]:
        """Yield a warning for each near miss in `names`, since ROS ignores unknown parameters."""
        for name in sorted(set(names) - cls.model_fields.keys()):
            for suggestion in difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.75):
                yield f"unknown parameter '{name}'; did you mean '{suggestion}'?"


def read_params_file(path: Path) -> dict[str, Any]:
    """Return the known parameters in a ROS parameter file, and log likely misspellings.

    The node's own section overrides the wildcard section `/**`.

    Raises:
        UserError: If the file is not valid YAML, or has no section or several for the node.
    """
    sections = dict(_walk_sections(read_yaml(path), ""))
    wildcard = sections.pop("/**", {})
    node_names = [name for name in sections if name.endswith("/spidermesh")] or list(sections)
    if len(node_names) > 1 or not (node_names or wildcard):
        detail = f"it has {', '.join(node_names)}" if node_names else "see config/spidermesh.yaml"
        raise UserError(f"{path} must contain the ros__parameters of one spidermesh node; {detail}")
    values = wildcard | (sections[node_names[0]] if node_names else {})
    for warning in Settings.find_misspelt_parameters(values):
        _LOGGER.warning(f"{path}: {warning}")
    return {name: value for name, value in values.items() if name in Settings.model_fields}


def _walk_sections(tree: dict[str, Any], node: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (node name, parameters) for each `ros__parameters` under the namespace `node`."""
    for key, value in tree.items():
        if isinstance(value, dict) and key == "ros__parameters":
            yield node, value
        elif isinstance(value, dict):
            yield from _walk_sections(value, f"{node}/{str(key).strip('/')}")
