"""Model files with random weights, to time or test an architecture that has no trained ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from spidermesh_ros.classes import CITYSCAPES, MFNET
from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.models.network_io import create_spec, save_model
from spidermesh_ros.models.registry import create_network, find_architecture
from spidermesh_ros.synthetic.scene import Street

_IMAGE_SIZE = (160, 128)  # width, height


@torch.no_grad()
def write_random_model(
    path: Path, architecture: str, options: Mapping[str, Any] | None = None
) -> None:
    """Write a model file of `architecture`, built with `options`, with seeded random weights.

    The classes are MFNet's, or those of Cityscapes for an RGB-only architecture. This reseeds
    torch's global generator.
    """
    classes = MFNET if find_architecture(architecture).uses_thermal else CITYSCAPES
    torch.manual_seed(0)
    network = create_network(architecture, len(classes), options)
    for parameter in network.parameters():
        if not parameter.any():  # A zero-initialized branch would hide its errors.
            torch.nn.init.normal_(parameter, std=0.05)
    # Estimate the BatchNorm statistics from one batch, or every pixel would get the same class.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    views = [Street(seed).render_view(seed, daylight=seed % 2) for seed in range(1, 5)]
    rgb, thermal = (
        torch.from_numpy(np.stack([cv2.resize(view[camera], _IMAGE_SIZE) for view in views]))
        for camera in (0, 1)
    )
    spec = create_spec(architecture, classes, options).replace_fields(terms="Random weights.")
    network.predict_coarse(*Normalize(spec.normalization)(rgb, thermal))
    save_model(path, spec, network.state_dict())
