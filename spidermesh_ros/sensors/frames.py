"""Camera frames and RGB-thermal pairs: the data between the cameras and the model."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Camera = Literal["rgb", "thermal"]
CAMERAS: tuple[Camera, Camera] = ("rgb", "thermal")
CAMERA_DISPLAY_NAMES = {"rgb": "RGB", "thermal": "thermal"}  # as written in messages
# Depth is also 16-bit and stereo "infra" is also grey, so only the name identifies a thermal topic.
THERMAL_NAME_PATTERN = re.compile(
    r"therm|lwir|boson|lepton|optris|radiometric|temperature|(\b|_)(tir|tau2?)(\b|_)"
)


def get_other_camera(camera: Camera) -> Camera:
    """Return the counterpart of `camera` in a pair."""
    return "thermal" if camera == "rgb" else "rgb"


def get_stamp_nanoseconds(header: Any, offset: float = 0.0) -> int:
    """Return a header's stamp plus `offset` seconds, clamped to the range of a ROS time."""
    stamp = header.stamp.sec * 10**9 + header.stamp.nanosec
    return min(max(0, stamp + round(offset * 1e9)), 2**31 * 10**9 - 1) if offset else stamp


@dataclass(eq=False)
class CameraFrame:
    """One decoded image with its times and its message header."""

    image: np.ndarray
    stamp: float  # seconds on the camera's clock
    arrival: float  # seconds on a steady clock
    header: Any = None
    is_emitted: bool = False  # whether the pairer has already passed it on


class Pair(NamedTuple):
    """The frames for one inference. Either may be None."""

    rgb: CameraFrame | None
    thermal: CameraFrame | None

    @property
    def frames(self) -> list[CameraFrame]:
        """The frames that are present, RGB first."""
        return [frame for frame in (self.rgb, self.thermal) if frame]

    @property
    def images(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The RGB and the thermal image."""
        return self.rgb.image if self.rgb else None, self.thermal.image if self.thermal else None

    @property
    def reference_frame(self) -> CameraFrame:
        """The frame whose stamp the result takes."""
        return self.frames[0]

    @property
    def mode(self) -> str:
        """The cameras that are present: "fused", "rgb_only" or "thermal_only"."""
        return "fused" if self.rgb and self.thermal else "rgb_only" if self.rgb else "thermal_only"
