"""Generated frames, data sets and messages."""

import functools
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import yaml

from spidermesh_ros.classes import MFNET
from spidermesh_ros.media.images import write_image
from spidermesh_ros.synthetic.scene import Street, View

SPIDERMESH = [sys.executable, "-m", "spidermesh_ros"]
SMALL = (96, 128)
# The run in each archive of test/released.
SAMPLE_TRAIN_COMMAND = (
    "train finetune data=data model.start_from=start.safetensors model.input_size=[96,128] "
    "batch_size=2 validations=1 checkpoint_seconds=0 steps=6"
)


@functools.cache
def render_frame(index=0, size=(480, 640), daylight=1.0):
    """Return frame `index` of the synthetic street at `size` (height, width)."""
    images = Street().render_view(1 + index / 3, daylight)
    return View(*(cv2.resize(i, size[::-1], interpolation=cv2.INTER_NEAREST) for i in images))


def render_blank_wall(color):
    """Return 480x640 RGB and thermal images of a plain wall, with vignetting and sensor noise."""
    y, x = np.mgrid[-1:1:480j, -1:1:640j]
    vignetting, random = 1 - 0.25 * (x * x + y * y), np.random.default_rng(0)
    rgb = random.normal(np.multiply.outer(vignetting, color), 3).astype(np.uint8)
    thermal = random.normal(100 + 40 * vignetting, 1).astype(np.uint8)
    return rgb, thermal


def write_frame(split, name, frame, directories=("rgb", "thermal", "labels")):
    for directory, image in zip(directories, frame, strict=False):
        write_image(split / directory / f"{name}.png", image)


def write_classes(root, classes):
    root.mkdir(parents=True, exist_ok=True)
    (root / "dataset.yaml").write_text(yaml.safe_dump({"format": 1, "classes": classes}))


def make_dataset(root, train=6, val=3, size=SMALL):
    """Write a data set of `train` and `val` frames with MFNet classes; return `root`."""
    write_classes(root, [entry.model_dump(mode="json") for entry in MFNET])
    for index in range(train + val):
        name, daylight = (f"{index:04}N", 0.0) if index % 2 else (f"{index:04}D", 1.0)
        write_frame(
            root / ("train" if index < train else "val"), name, render_frame(index, size, daylight)
        )
    return root


def create_raw_message(image, encoding=None, stamp=0.0, pad=0, big_endian=False, height=None):
    """Return the fields of a sensor_msgs/Image, as a bag reader provides them."""
    default_encoding = {"uint8": "mono8", "uint16": "mono16", "float32": "32FC1"}.get(
        image.dtype.name
    )
    stored = image.astype(image.dtype.newbyteorder(">" if big_endian else "<"), order="C")
    rows = np.pad(stored.reshape(len(image), -1).view(np.uint8), ((0, 0), (0, pad)), "edge")
    sec, nanosec = divmod(round(stamp * 1e9), 10**9)
    return SimpleNamespace(
        header=SimpleNamespace(stamp=SimpleNamespace(sec=sec, nanosec=nanosec), frame_id="camera"),
        height=height or image.shape[0],
        width=image.shape[1],
        encoding=encoding or ("rgb8" if image.ndim == 3 else default_encoding),
        is_bigendian=int(big_endian),
        step=rows.shape[1],
        data=rows.tobytes(),
    )


def write_registration(path, homography, rgb=SMALL, thermal=SMALL, **thermal_lens):
    values = {
        "format": 1,
        "rgb": {"height": rgb[0], "width": rgb[1]},
        "thermal": {"height": thermal[0], "width": thermal[1], **thermal_lens},
        "homography": np.asarray(homography, float).tolist(),
    }
    path.write_text(yaml.safe_dump(values))
    return path


def compute_iou(predicted, truth, class_id):
    predicted, truth = predicted == class_id, truth == class_id
    return (predicted & truth).sum() / (predicted | truth).sum()
