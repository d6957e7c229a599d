"""Frames and comparisons for the CUDA back end, which also runs on a CPU without capture."""

import cv2
import numpy as np
import torch

from devtools.samples import render_frame, write_registration
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import DRIVABLE, find_class_ids, get_class_names
from spidermesh_ros.inference.backends.cuda_backend import CudaBackend
from spidermesh_ros.inference.backends.torch_backend import TorchBackend
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network

THERMAL_SIZE = (512, 640)  # of a registered camera


def create_device_backend(spec, device, precision, **options):
    """Return a `CudaBackend` for the default model with `spec`."""
    network = load_network(ModelFile.open(DEFAULT_MODEL))
    return CudaBackend(network, spec, "main", torch.device(device), precision, **options)


def create_reference_backend(spec, device):
    """Return the default model in float32, with preprocessing and postprocessing in NumPy."""
    network = load_network(ModelFile.open(DEFAULT_MODEL))
    return TorchBackend(network, spec, "main", torch.device(device), "float32")


def render_raw_pair(index, size, dtype, is_registered=False):
    """Return synthetic frame `index` with sensor noise, and thermal in the units of `dtype`."""
    random, view = np.random.default_rng(index), render_frame(index)
    rgb = cv2.resize(view.rgb, size[::-1])
    rgb = cv2.add(rgb, random.integers(0, 4, rgb.shape, np.uint8))
    thermal = cv2.resize(view.thermal, (THERMAL_SIZE if is_registered else size)[::-1])
    gain, offset = {"uint8": (1, 0), "uint16": (7, 32_000), "int16": (7, -500)}.get(
        dtype, (0.1, 280)
    )
    return rgb, ((thermal + random.random(thermal.shape, np.float32)) * gain + offset).astype(dtype)


def write_partial_registration(path, size):
    """Write a registration in which the thermal camera misses a margin of an image of `size`."""
    scale_y, scale_x = np.divide(size, THERMAL_SIZE)
    homography = [[0.93 * scale_x, 0.02 * scale_x, 5], [-0.01, 0.95 * scale_y, 3], [0, 0, 1]]
    return write_registration(path, homography, size, THERMAL_SIZE)


def find_drivable_ids(spec):
    return find_class_ids(get_class_names(spec.classes), DRIVABLE)


def read_continuous_outputs(result, class_ids):
    """Return the confidence, the probability of `class_ids` and both demand maps."""
    probability = result.compute_class_probability(class_ids)
    return result.confidence, probability, result.demand_rgb, result.demand_thermal


def compare_results(result, expected, class_ids):
    """Return the fraction of equal labels, and the absolute errors of the other four images."""
    outputs = (read_continuous_outputs(each, class_ids) for each in (result, expected))
    return np.mean(result.labels == expected.labels), np.stack(list(map(cv2.absdiff, *outputs)))
