"""Frozen DINOv2 features, for the head of a teacher and for feature distillation."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from spidermesh_ros.errors import create_choice_error
from spidermesh_ros.utils.files import write_atomically
from spidermesh_training.engine.pretrained import Runtime, report_model_download_errors

WIDTHS = {"small": 384, "base": 768}  # channels of one transformer block
BACKBONES = {size: f"vit_{size}_patch14_reg4_dinov2.lvd142m" for size in WIDTHS}
MAX_INPUT_SIZE = (480, 640)  # the cost of attention is quadratic in the pixel count
PATCH_SIZE = 14
_BLOCKS = [7, 11]  # the earlier block encodes more shape, the last more semantics


class Backbone:
    """A frozen DINOv2 feature extractor. `size` is "small" or "base".

    Raises:
        UserError: `size` is unknown, or the pretrained weights cannot be downloaded.
    """

    def __init__(self, size: str, runtime: Runtime, pretrained: bool = True) -> None:
        if size not in BACKBONES:
            raise create_choice_error("backbone", size, BACKBONES)
        self.size, self.runtime = size, runtime
        with report_model_download_errors(f"timm/{BACKBONES[size]}"):
            network: Any = timm.create_model(BACKBONES[size], pretrained, dynamic_img_size=True)
        self._network = network.eval().to(runtime.device)
        self.channels = len(_BLOCKS) * WIDTHS[size]

    def extract_features(
        self, image: np.ndarray, cache_directory: Path | None = None
    ) -> np.ndarray:
        """Return CxHxW float16 features of a uint8 `image`, cached in `cache_directory` if set."""
        if cache_directory is None:
            return self._run_network(image)
        path = _get_cache_path(image, cache_directory)
        if not path.exists():
            with write_atomically(path) as partial:
                np.save(partial, self._run_network(image))
        return np.load(path, mmap_mode="r")

    def _run_network(self, image: np.ndarray) -> np.ndarray:
        height, width = (PATCH_SIZE * max(1, round(n / PATCH_SIZE)) for n in image.shape[:2])
        with self.runtime.enable_inference_mode():
            maps = self._network.forward_intermediates(
                self.runtime.create_batch(image, (height, width)),
                _BLOCKS,
                norm=True,
                intermediates_only=True,
            )
        return torch.cat(maps, dim=1)[0].half().cpu().numpy()


def load_cached_features(image: np.ndarray, cache_directory: Path) -> np.ndarray | None:
    """Return the memory-mapped features of `image`, or None if they are not cached."""
    path = _get_cache_path(image, cache_directory)
    return np.load(path, mmap_mode="r") if path.exists() else None


def _get_cache_path(image: np.ndarray, cache_directory: Path) -> Path:
    digest = hashlib.sha256(repr(image.shape).encode() + image.tobytes()).hexdigest()
    return cache_directory / f"{digest[:32]}.npy"
