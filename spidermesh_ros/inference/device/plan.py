"""The host's share of preprocessing when a GPU does the rest: a tone table and a thermal warp."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spidermesh_ros.inference.device.thermal_warp import ThermalWarp
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.preprocess import RawFrame
from spidermesh_ros.sensors.registration import Size
from spidermesh_ros.sensors.tone_table import IDENTITY_TABLE, ToneTable
from spidermesh_ros.sensors.valid_pixels import is_valid_pixel, subsample_image

MAX_CACHED_LAYOUTS = 4  # a pair, either camera alone, and a pair whose thermal the host scales
_DEVICE_DTYPES = {np.dtype(name) for name in ("uint8", "uint16", "int16", "float32", "float64")}


class InputLayout(NamedTuple):
    """The properties of a frame that determine the device's input buffers and operators."""

    letterbox: Letterbox
    rgb_shape: Size | None
    thermal_shape: Size | None
    thermal_dtype: str | None
    warp: ThermalWarp | None


class FramePlan(NamedTuple):
    """Everything that the device needs for one frame. A missing camera's image is None."""

    letterbox: Letterbox
    rgb: np.ndarray | None
    thermal: np.ndarray | None
    table: ToneTable = IDENTITY_TABLE
    warp: ThermalWarp | None = None  # None if `thermal` has the content's size
    border_threshold: float = -np.inf  # a colder pixel outside `warp.inner` is invalid

    @property
    def layout(self) -> InputLayout:
        """The key under which frames share buffers and a captured graph."""
        rgb_shape = None if self.rgb is None else self.rgb.shape
        if self.thermal is None:
            return InputLayout(self.letterbox, rgb_shape, None, None, None)
        dtype = "float32" if self.thermal.dtype.kind == "f" else self.thermal.dtype.name
        return InputLayout(self.letterbox, rgb_shape, self.thermal.shape, dtype, self.warp)


class FramePlanner:
    """Creates frame plans, and caches the warps of the most recent camera setups."""

    def __init__(self) -> None:
        self._get_warp = lru_cache(MAX_CACHED_LAYOUTS)(ThermalWarp)

    def plan_frame(self, frame: RawFrame) -> FramePlan:
        """Return the plan for `frame`.

        The device warps a calibrated thermal camera's image. The host resizes any other, which
        costs about as much as computing the tone table's sample of it. The host also scales an
        image that needs more than a table lookup, such as one with invalid pixels.

        Raises:
            UserError: The thermal scaling does not apply to the image's dtype.
        """
        rgb, thermal, handling = frame.rgb, frame.thermal, frame.handling
        letterbox, setup = frame.letterbox, frame.camera_setup
        if thermal is None or handling is None:
            return FramePlan(letterbox, rgb, None)
        if setup.registration.get_remap_maps(thermal.dtype) and _is_device_compatible(thermal):
            warp = self._get_warp(setup.registration, setup.body_mask, letterbox, thermal.dtype)
            sample, border_threshold = warp.sample_content(thermal)
            if table := handling.compute_table_from_sample(sample):
                return FramePlan(letterbox, rgb, thermal, table, warp, border_threshold)
        resized = frame.resize_thermal()
        if _is_device_compatible(resized) and (
            table := handling.compute_table_from_sample(subsample_image(resized))
        ):
            return FramePlan(letterbox, rgb, resized, table)
        return FramePlan(letterbox, rgb, handling.to_uint8(resized))


def _is_device_compatible(thermal: np.ndarray) -> bool:
    return thermal.dtype in _DEVICE_DTYPES and bool(is_valid_pixel(thermal).all())
