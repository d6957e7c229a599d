"""Cameras, point clouds and transforms with known geometry, for the tests of `geometry`."""

from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np

from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.geometry.point_cloud import Field
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE, CLASS_NAMES, LABEL_IDS
from spidermesh_ros.synthetic.scene import KERB

MATRIX = np.reshape(CAMERA_MATRIX, (3, 3))
ROAD, PERSON, CAR, WALL = (LABEL_IDS[name] for name in ("road", "person", "car", "building"))
_GROUND = ROAD, LABEL_IDS["pavement"]
FRAME_PERIOD_NS = 10**8


def create_lens(matrix=MATRIX, size=(480, 640), model="plumb_bob", distortion=()):
    """Create a lens for images of `size` (height, width), by default the synthetic street's."""
    return Lens(size[1], size[0], matrix, distortion, model)


LENS = create_lens()


def create_surroundings(**settings):
    """Create a `Surroundings` with the street's camera pose, unless `settings` override it."""
    return Surroundings(GeometrySettings(**{"camera_pose": CAMERA_POSE} | settings))


def create_result(labels):
    """Return a result of `labels`, with a confidence of 1 on the ground and of 0.8 elsewhere."""
    return Labels(labels, np.where(np.isin(labels, _GROUND), 255, 204).astype(np.uint8))


def create_frame(labels, surroundings=None, stamp=FRAME_PERIOD_NS, lens=LENS, names=CLASS_NAMES):
    """Return the geometry of one frame of `labels`."""
    surroundings = surroundings or create_surroundings()
    return surroundings.frame(create_result(labels), names, stamp, "camera", lens)


def get_range(scan, bearing=0.0):
    """Return the range of `scan` at the bearing nearest to `bearing`, in radians."""
    return scan.ranges[np.abs(scan.angles - bearing).argmin()]


def create_road_labels():
    """Return a 640x480 label image with road below the horizon and sky above it."""
    labels = np.full((480, 640), ROAD, np.uint8)
    labels[:229] = LABEL_IDS["sky"]
    return labels


def draw_board(labels, label, x, y, width=0.5, height=1.7):
    """Draw an upright rectangle at (`x`, `y`) metres in `labels`, through the street's camera."""
    columns = [round(320 - 560 * (y + sign * width / 2) / x) for sign in (1, -1)]
    rows = [round(228 + 560 * (1.3 - z) / x) for z in (height, 0)]
    labels[max(rows[0], 0) : rows[1] + 1, max(columns[0], 0) : columns[1] + 1] = label
    return labels


def create_board_points(x, y, width=0.5, height=1.7, step=0.05):
    """Return Nx3 points, `step` metres apart, on the rectangle that `draw_board` draws."""
    ys, zs = np.mgrid[y - width / 2 + 0.02 : y + width / 2 : step, 0.05:height:step]
    return np.stack([np.full(ys.size, x), ys.ravel(), zs.ravel()], 1)


def create_header(frame_id, stamp=FRAME_PERIOD_NS):
    """Create a message header for `stamp`, in nanoseconds."""
    seconds, nanoseconds = divmod(stamp, 10**9)
    return SimpleNamespace(
        frame_id=frame_id, stamp=SimpleNamespace(sec=seconds, nanosec=nanoseconds)
    )


def create_point_cloud(points, frame_id="base_link", stamp=FRAME_PERIOD_NS):
    """Create a PointCloud2 stub from Nx3 or Nx4 `points` (x, y, z and intensity)."""
    points = np.ascontiguousarray(points, "<f4")
    step = 4 * points.shape[1]
    return SimpleNamespace(
        header=create_header(frame_id, stamp), height=1, width=len(points), is_bigendian=False,
        fields=[Field(name, 4 * index, 7) for index, name in enumerate("xyzi"[: points.shape[1]])],
        point_step=step, row_step=step * len(points), data=points.tobytes(), is_dense=True,
    )  # fmt: skip


def read_added_field(cloud, name="label"):
    """Return each point's value of the field `name`, which must be below 256."""
    field = next(field for field in cloud.fields if field.name == name)
    offset = field.offset + (3 if cloud.is_bigendian and field.datatype == 6 else 0)
    return cloud.data[offset :: cloud.point_step]


def create_transform(parent, child, translation=(0, 0, 0), rotation=(0, 0, 0, 1), stamp=0):
    """Create a TransformStamped stub; `rotation` is a quaternion (x, y, z, w)."""
    transform = SimpleNamespace(
        translation=SimpleNamespace(**dict(zip("xyz", translation, strict=True))),
        rotation=SimpleNamespace(**dict(zip("xyzw", rotation, strict=True))),
    )
    return SimpleNamespace(
        header=create_header(parent, stamp), child_frame_id=child, transform=transform
    )


@cache
def _compute_remap_grid(pitch, roll, model, distortion):
    grid = np.mgrid[:640, :480].T.reshape(-1, 1, 2).astype(float)
    undistort = cv2.fisheye.undistortPoints if model == "equidistant" else cv2.undistortPoints
    flat = undistort(grid, MATRIX, np.array(distortion or (0.0,) * 4)).reshape(-1, 2)
    down, clockwise = (cv2.Rodrigues(np.array(v, float))[0] for v in ([-pitch, 0, 0], [0, 0, roll]))
    rays = np.c_[flat, np.ones(len(flat))] @ (MATRIX @ down @ clockwise).T
    return (rays[:, :2] / rays[:, 2:]).reshape(480, 640, 2).astype(np.float32)


def reproject_labels(labels, pitch=0.0, roll=0.0, model="plumb_bob", distortion=()):
    """Warp the street's labels to another camera at the same position, by OpenCV's lens models."""
    pixels = _compute_remap_grid(pitch, roll, model, distortion)
    return cv2.remap(labels, pixels, None, cv2.INTER_NEAREST, borderValue=255)


def compute_true_ranges(street, time, angles):
    """Return the ground-truth range at each of `angles`, and whether it ends at a car.

    The range is NaN along a prop's outline, where an arm or a bonnet overhangs.
    """
    at_car = np.zeros(len(angles), bool)
    sine = np.abs(np.sin(angles)) + 1e-9
    ranges, uncertain = KERB / sine, np.full(len(angles), np.inf)
    # The minimum half-width on the ground and the maximum half-width, in metres.
    half_widths = {"car": (0.8, 1.0), "person": (0.15, 0.4), "cone": (0.2, 0.27)}
    for name, x, y in street.get_prop_positions(time):
        if name not in half_widths:
            continue
        offset, distance = np.abs(x * np.tan(angles) - y), x / np.cos(angles)
        hit = np.where(offset < half_widths[name][0], distance, np.inf)
        near = offset < half_widths[name][1]
        if name == "car":
            flank = (abs(y) - 0.88) / sine
            along = np.where(angles * y > 0, flank * np.cos(angles) - x, -1)
            hit = np.where((along > 0) & (along < 3.1), flank, hit)  # between the wheels
            near |= (along > 0) & (along < 4.4)
        at_car[hit < ranges] = name == "car"
        ranges = np.minimum(ranges, hit)
        uncertain = np.where(near & np.isinf(hit), np.minimum(uncertain, distance), uncertain)
    return np.where(uncertain < ranges, np.nan, ranges), at_car
