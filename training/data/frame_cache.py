"""The inputs of augmentation: preprocessed frames, and their cached teacher features."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.inference.letterbox import choose_input_size
from spidermesh_ros.inference.preprocess import preprocess_images
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.augment import GRID_STRIDE, Warp
from spidermesh_training.data.dataset import DatasetFrame, Sample
from spidermesh_training.data.selection import Source

_CELL_SIZE = 16  # pixels of the example; approximately the teacher's patch size


class Frame(NamedTuple):
    """A preprocessed frame with the model's label ids. Do not modify its arrays.

    Attributes:
        planes: 5xHxW uint8 red, green, blue, thermal and labels. A missing camera is black.
        label_grid: The labels at `GRID_STRIDE`, in host memory.
        cameras: Whether the frame has RGB, and whether it has thermal.
    """

    planes: Tensor
    label_grid: np.ndarray
    cameras: tuple[bool, bool]

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, in pixels."""
        return self.planes.shape[1], self.planes.shape[2]

    def replace_labels(self, labels: np.ndarray) -> "Frame":
        """Return a copy with the HxW uint8 `labels`."""
        planes = torch.cat([self.planes[:4], torch.from_numpy(labels)[None].to(self.planes.device)])
        return Frame(planes, labels[::GRID_STRIDE, ::GRID_STRIDE].copy(), self.cameras)

    def get_rgb(self) -> np.ndarray | None:
        """Return the HxWx3 RGB image in host memory, or None if the frame has none."""
        return cv2.merge([*self.planes[:3].cpu().numpy()]) if self.cameras[0] else None


class FrameCache:
    """Reads frames with the preprocessing of the deployed model `spec`, and caches them."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._frames: dict[tuple[str, Sample], Frame] = {}
        self._replaced_labels: dict[tuple[str, Sample], np.ndarray] = {}  # encoded as PNG

    def cache_frames(
        self, samples: Sequence[tuple[Source, Sample]], free_bytes: dict[torch.device, float]
    ) -> list[int]:
        """Cache `samples` on each device of `free_bytes` in turn, until all are full.

        Returns:
            The number of frames on each device.
        """
        remaining, counts = dict(free_bytes), dict.fromkeys(free_bytes, 0)
        with closing(parallel_map(lambda pair: self.read_frame(*pair), samples)) as frames:
            progress = track_progress(frames, "Loading", len(samples))
            for frame, (source, sample) in zip(progress, samples, strict=True):
                size = frame.planes.nbytes
                device = next((key for key, free in remaining.items() if free >= size), None)
                if device is None:
                    break
                remaining[device] -= size
                counts[device] += 1
                self._frames[source.name, sample] = frame._replace(planes=frame.planes.to(device))
        return list(counts.values())

    def read_frame(self, source: Source, sample: Sample) -> Frame:
        """Return a frame from the cache, or else from its files."""
        key = source.name, sample
        if cached := self._frames.get(key):
            return cached
        stored = source.dataset.read_frame(sample)
        if stored.labels is not None:
            stored = stored._replace(labels=cv2.LUT(stored.labels, source.to_model))
        frame = self.preprocess_frame(stored)
        if key in self._replaced_labels:
            labels = cv2.imdecode(self._replaced_labels[key], cv2.IMREAD_GRAYSCALE)
            assert labels is not None
            return frame.replace_labels(labels)
        return frame

    def replace_labels(self, source: Source, sample: Sample, labels: np.ndarray) -> None:
        """Make `read_frame` return the HxW uint8 `labels` for `sample`, cached or not."""
        key = source.name, sample
        if cached := self._frames.get(key):
            self._frames[key] = cached.replace_labels(labels)
        else:
            self._replaced_labels[key] = cv2.imencode(".png", labels)[1]

    def preprocess_frame(self, frame: DatasetFrame) -> Frame:
        """Resize `frame` to the model's input size and apply the model's thermal scaling."""
        input_size = partial(choose_input_size, self._spec.input_size)
        inputs = preprocess_images(frame.rgb, frame.thermal, input_size, self._spec.thermal)
        size = inputs.letterbox.content
        planes = np.zeros((5, *size), np.uint8)
        if inputs.rgb is not None:
            planes[:3] = cv2.split(inputs.rgb)
        if inputs.thermal is not None:
            planes[3] = inputs.thermal
        if frame.labels is None:
            planes[4] = NO_LABEL
        else:
            planes[4] = cv2.resize(frame.labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        cameras = inputs.rgb is not None, inputs.thermal is not None
        label_grid = planes[4, ::GRID_STRIDE, ::GRID_STRIDE].copy()
        return Frame(torch.from_numpy(planes), label_grid, cameras)


class TeacherFeatures(NamedTuple):
    """The source of feature distillation targets.

    Attributes:
        channels: Number of feature channels.
        load_features: Returns the CxHxW features of a full RGB frame, or None if not cached.
    """

    channels: int
    load_features: Callable[[np.ndarray], np.ndarray | None]

    def compute_targets(self, rgb: np.ndarray | None, pasted: np.ndarray, warp: Warp) -> np.ndarray:
        """Warp the teacher's features of a frame to align them with an augmented example.

        Args:
            rgb: The original RGB frame, or None.
            pasted: The RGB frame after copy-paste augmentation.
            warp: The transform from the example to the frame.

        Returns:
            CxHxW targets, which are zero outside the frame and where `pasted` differs from `rgb`.
        """
        rows, columns = (max(1, round(length / _CELL_SIZE)) for length in warp.size)
        features = None if rgb is None else self.load_features(rgb)
        if features is None:
            return np.zeros((self.channels, rows, columns), np.float32)
        y, x = np.indices((rows, columns)) + 0.5
        centres = [x * warp.size[1] / columns - 0.5, y * warp.size[0] / rows - 0.5, np.ones_like(x)]
        in_frame = np.stack(centres, -1) @ warp.to_source.T
        grid = torch.tensor((2 * in_frame + 1) / pasted.shape[1::-1] - 1).float()[None]

        def sample_maps(maps: np.ndarray, mode: str, padding: str) -> np.ndarray:
            batch = torch.tensor(maps).float()[None]
            return F.grid_sample(batch, grid, mode, padding, align_corners=False)[0].numpy()

        is_valid = sample_maps((pasted == rgb).all(2)[None], "nearest", "zeros")
        return sample_maps(features, "bilinear", "border") * is_valid
