"""Loading, preprocessing and runtime settings that the pretrained teacher models share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from spidermesh_ros.errors import report_download_errors
from spidermesh_ros.inference.backends.base import BackendOptions
from spidermesh_ros.inference.backends.torch_backend import choose_device
from spidermesh_ros.inference.preprocess import PreprocessedFrame, preprocess_images
from spidermesh_ros.models.model_file import IMAGENET
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.utils.allocator import keep_freed_memory

# Thermal images are stretched to photographic contrast, regardless of the camera's gain control.
_STRETCH = ThermalHandling(trained_range=(10, 220))
_STRETCH_8_BITS = ThermalHandling(trained_range=(10, 220), min_span=8)


@dataclass(frozen=True)
class Runtime:
    """The device and precision with which teacher models run."""

    device: torch.device
    bfloat16: bool = False

    def create_batch(self, image: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Convert a uint8 colour or grey `image` to an ImageNet-normalized 1x3xHxW of `size`."""
        is_downscale = size[0] < image.shape[0]
        interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
        resized = np.atleast_3d(cv2.resize(image, size[::-1], interpolation=interpolation))
        mean, std = np.array([IMAGENET.mean[:3], IMAGENET.std[:3]], np.float32)
        normalized = (resized / np.float32(255) - mean) / std
        return torch.from_numpy(normalized)[None].permute(0, 3, 1, 2).to(self.device)

    @contextmanager
    def enable_inference_mode(self) -> Iterator[None]:
        """Disable gradients within the context, and autocast to bfloat16 if configured."""
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, self.bfloat16):
            yield


def preprocess_for_teacher(
    rgb: np.ndarray | None, thermal: np.ndarray | None, max_size: tuple[int, int]
) -> PreprocessedFrame:
    """Preprocess a frame for a model that was pretrained on photographs.

    Both images are reduced to at most `max_size` (height, width), and thermal contrast is
    stretched.
    """
    height, width = next(image.shape[:2] for image in (rgb, thermal) if image is not None)
    canvas, handling = (min(height, max_size[0]), min(width, max_size[1])), _STRETCH
    if thermal is not None and thermal.dtype == np.uint8:
        thermal, handling = thermal.astype(np.float32), _STRETCH_8_BITS
    return preprocess_images(rgb, thermal, canvas, handling)


def report_model_download_errors(name: str) -> AbstractContextManager[None]:
    """Return a context that converts a failed download of the model `name` to a `UserError`."""
    hint = "connect to huggingface.co once, or copy ~/.cache/huggingface from a machine that has"
    return report_download_errors(f"the teacher {name}", hint)


def load_transformers_model(class_name: str, name: str, runtime: Runtime) -> Any:
    """Load the Hugging Face model `name` as `transformers.<class_name>`, in evaluation mode.

    Raises:
        UserError: The model is not cached and cannot be downloaded.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with report_model_download_errors(name):
        return getattr(transformers, class_name).from_pretrained(name).eval().to(runtime.device)


def create_runtime(device: str, bfloat16: bool) -> Runtime:
    """Create a `Runtime` on `device`, or raise `UserError` if that is invalid or unavailable."""
    BackendOptions(device=device)
    keep_freed_memory()
    return Runtime(choose_device(device), bfloat16)
