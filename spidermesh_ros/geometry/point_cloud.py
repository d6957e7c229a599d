"""PointCloud2 data: reading positions, appending label fields, and clouds from depth images.

A depth image must be registered to the RGB camera.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.media.pixels import format_size

# The NumPy type of each PointField datatype.
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}
_UINT8, _UINT32, _FLOAT32 = 2, 6, 7
# Float depth whose nearest 1% is beyond this value is in millimetres.
_MAX_NEAR_DEPTH = 60.0
# PCL's XYZRGBL point type, which packs the colour's bytes into a float.
POINT = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4"), ("rgb", "f4"), ("label", "u4")])


class Field(NamedTuple):
    """The fields of `sensor_msgs/PointField`."""

    name: str
    offset: int
    datatype: int
    count: int = 1  # type: ignore[assignment]  # PointField's name hides tuple.count


_FIELDS = [
    Field(name, offset, _FLOAT32 if dtype.kind == "f" else _UINT32)
    for name, (dtype, offset, *_) in (POINT.fields or {}).items()
]


class Cloud(NamedTuple):
    """The fields of `sensor_msgs/PointCloud2`."""

    header: Any
    height: int
    width: int
    fields: list[Field]
    is_bigendian: bool
    point_step: int
    row_step: int
    data: np.ndarray  # flat uint8
    is_dense: bool


def read_positions(cloud: Any) -> np.ndarray:
    """Return the 3xN float32 positions of an rclpy or rosbags PointCloud2, in row-major order.

    Raises:
        UserError: The x, y or z field is missing or invalid, or the data is too short.
    """
    if not _has_points(cloud):
        return np.empty((3, 0), np.float32)
    fields = {field.name: field for field in cloud.fields}
    xyz = np.empty((3, cloud.height, cloud.width), np.float32)
    for axis, name in zip(xyz, "xyz", strict=True):
        field = fields.get(name)
        if field is None or field.datatype not in _TYPES:
            raise UserError(f"the cloud has no numeric field '{name}'; it needs x, y and z")
        dtype = np.dtype((">" if cloud.is_bigendian else "<") + _TYPES[field.datatype])
        if field.offset + dtype.itemsize > cloud.point_step:
            raise UserError(f"the cloud's '{name}' lies beyond its point_step; fix its publisher")
        with np.errstate(over="ignore", invalid="ignore"):
            axis[:] = _view_field(cloud, dtype, field.offset)
    return xyz.reshape(3, -1)


def append_label_fields(cloud: Any, labels: np.ndarray, confidence: np.ndarray) -> Cloud:
    """Return a copy of `cloud` with a uint32 `label` and a uint8 `confidence` after each point.

    `labels` and `confidence` have one value per point. A field name that the cloud already uses
    gets the prefix `spidermesh_`. A cloud whose data is too short raises `UserError`.
    """
    old_step = cloud.point_step
    label_offset = (old_step + 3) // 4 * 4
    step = label_offset + 8  # floats stay aligned
    data = np.zeros((len(labels), step), np.uint8)
    if _has_points(cloud):
        point_type = np.dtype((np.void, old_step))
        shape, strides = (cloud.height, cloud.width), (cloud.width * step, step)
        np.ndarray(shape, point_type, data, 0, strides)[:] = _view_field(cloud, point_type, 0)
        data[:, label_offset + (3 if cloud.is_bigendian else 0)] = labels
        data[:, label_offset + 4] = confidence
    fields = [Field(old.name, old.offset, old.datatype, old.count) for old in cloud.fields]
    for name, offset, datatype in (("label", 0, _UINT32), ("confidence", 4, _UINT8)):
        while any(field.name == name for field in fields):
            name = f"spidermesh_{name}"
        fields.append(Field(name, label_offset + offset, datatype))
    return Cloud(
        cloud.header, cloud.height, cloud.width, fields, bool(cloud.is_bigendian),
        step, cloud.width * step, data.ravel(), bool(cloud.is_dense),
    )  # fmt: skip


def _get_row_step(cloud: Any) -> int:
    return max(cloud.row_step, cloud.width * cloud.point_step)  # some drivers leave it at 0


def _has_points(cloud: Any) -> bool:
    """Return whether `cloud` has points; raise `UserError` if its data is too short for them."""
    if not (cloud.height and cloud.width):
        return False
    required = (cloud.height - 1) * _get_row_step(cloud) + cloud.width * cloud.point_step
    if required > len(cloud.data) or not cloud.point_step:
        raise UserError(
            f"the cloud has {len(cloud.data)} bytes for {cloud.width}x{cloud.height} points of "
            f"{cloud.point_step} bytes; fix its publisher"
        )
    return True


def _view_field(cloud: Any, dtype: np.dtype, offset: int) -> np.ndarray:
    shape, strides = (cloud.height, cloud.width), (_get_row_step(cloud), cloud.point_step)
    return np.ndarray(shape, dtype, np.frombuffer(cloud.data, np.uint8), offset, strides)


def create_labelled_points(
    depth: np.ndarray, labels: np.ndarray, projection: Sequence[float], colors: np.ndarray
) -> np.ndarray:
    """Return the result of `create_organised_points` flattened, without pixels that lack depth."""
    points = create_organised_points(depth, labels, projection, colors).ravel()
    return points.compress(~np.isnan(points["z"]))


def create_organised_points(
    depth: np.ndarray, labels: np.ndarray, projection: Sequence[float], colors: np.ndarray
) -> np.ndarray:
    """Unproject a depth image to an HxW array of `POINT`, in metres in the optical frame.

    Args:
        depth: HxW depth, as uint16 millimetres or float metres. Invalid pixels yield NaN.
        labels: The HxW image of class ids.
        projection: The intrinsics (fx, fy, cx, cy), in pixels.
        colors: The 256x3 RGB palette.

    Raises:
        UserError: `check_depth` rejects the depth image, or a focal length is not positive.
    """
    check_depth(depth, labels.shape)
    fx, fy, cx, cy = projection
    if not (fx > 0 and fy > 0):
        raise UserError("the camera info has no focal length; calibrate the RGB camera")
    z = convert_depth_to_metres(depth)
    rows, columns = np.ogrid[: depth.shape[0], : depth.shape[1]]
    points = np.empty(depth.shape, POINT)
    points["x"] = ((columns - cx) / fx).astype(np.float32) * z
    points["y"] = ((rows - cy) / fy).astype(np.float32) * z
    points["z"] = z
    points["label"] = labels
    packed = (colors.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)).view(np.float32)
    points["rgb"] = packed.take(labels)
    return points


def create_cloud(points: np.ndarray) -> Cloud:
    """Wrap a flat or organised array of `POINT` in a `Cloud` without a header."""
    height, width = np.atleast_2d(points).shape
    data, is_dense = points.ravel().view(np.uint8), points.ndim == 1
    step = POINT.itemsize
    return Cloud(None, height, width, _FIELDS, False, step, width * step, data, is_dense)


def check_depth(depth: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise `UserError` unless `depth` is uint16 or float and has the RGB image's HxW `shape`."""
    if depth.shape != shape:
        raise UserError(
            f"depth is {format_size(depth.shape)} and RGB is {format_size(shape)}; "
            "use a one-channel depth image that is registered to RGB"
        )
    if depth.dtype != np.uint16 and depth.dtype.kind != "f":
        raise UserError(f"depth must be 16UC1 or 32FC1, not {depth.dtype}")


def convert_depth_to_metres(depth: np.ndarray) -> np.ndarray:
    """Convert uint16 millimetres, or float metres or millimetres, to float32 metres or NaN."""
    z = depth.astype(np.float32) * np.float32(0.001 if depth.dtype == np.uint16 else 1)
    z[~(np.isfinite(z) & (z > 0))] = np.nan
    if depth.dtype.kind == "f" and np.count_nonzero(z < _MAX_NEAR_DEPTH) < 0.01 * np.sum(z > 0):
        z *= np.float32(0.001)
    return z
