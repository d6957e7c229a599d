"""Recognition of the frames that a model was trained on, even if renamed, resized or mirrored.

A model stores a perceptual hash of each training image: the signs of 16x16 DCT coefficients.
"""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence

import cv2
import numpy as np

from spidermesh_ros.models.model_file import WEIGHTS_DIRECTORY, ModelFile, list_bundled_models
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_training.data.dataset import Sample, read_images

FRAMES_KEY = "frames"  # in `ModelSpec.training`
BUNDLED_FRAMES_PATH = WEIGHTS_DIRECTORY / "training-frames.json"
_SIDE = 16
_BIT_COUNT = _SIDE * _SIDE
# Between MFNet and MSRS, copies of a frame differ in up to 4 bits, and other frames in 24 or more.
_MAX_DISTANCE = 8
_MIRROR_SIGNS = np.tile(np.array([1, -1], np.float32), _BIT_COUNT // 2)


def compute_fingerprint(rgb: np.ndarray | None, thermal: np.ndarray | None) -> bytes:
    """Return the 32-byte hash of `rgb`, or else of `thermal`; empty for a featureless image."""
    image = thermal if rgb is None else cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    assert image is not None
    grey = np.nan_to_num(image.astype(np.float32))
    thumbnail = cv2.resize(grey, (2 * _SIDE, 2 * _SIDE), interpolation=cv2.INTER_AREA)
    if thumbnail.std() < 0.1:
        return b""
    return np.packbits(cv2.dct(thumbnail)[:_SIDE, :_SIDE] > 0).tobytes()


def encode_fingerprints(
    by_dataset: Mapping[str, Iterable[bytes]], start: ModelFile | None = None
) -> dict[str, str]:
    """Return the value of `FRAMES_KEY` for a model that continues from `start`."""
    merged = read_fingerprints(start) if start else {}
    for name, fingerprints in by_dataset.items():
        data, length = merged.get(name, b""), _BIT_COUNT // 8
        known = (data[offset : offset + length] for offset in range(0, len(data), length))
        merged[name] = b"".join(dict.fromkeys([*known, *fingerprints]))
    return {name: base64.b64encode(data).decode() for name, data in merged.items()}


def read_fingerprints(file: ModelFile) -> dict[str, bytes]:
    """Return the concatenated hashes of the training frames of `file`, by data set name."""
    encoded = file.spec.training.get(FRAMES_KEY)
    if not isinstance(encoded, dict):
        table = json.loads(BUNDLED_FRAMES_PATH.read_bytes())
        names = (
            name
            for model in list_bundled_models()
            if ModelFile.open(model, check_weights=False).weights_sha256 == file.weights_sha256
            for name in table["models"].get(model, ())
        )
        encoded = {name: table["datasets"][name] for name in names}
    return {name: base64.b64decode(text) for name, text in encoded.items()}


def find_training_frames(file: ModelFile, samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the names of the `samples` that `file` was trained on, by training data set."""
    known = {name: _to_signs(data) for name, data in read_fingerprints(file).items() if data}
    if not known:
        return {}
    overlap: dict[str, list[str]] = {}
    fingerprints = parallel_map(lambda sample: compute_fingerprint(*read_images(sample)), samples)
    for sample, fingerprint in zip(samples, fingerprints, strict=True):
        signs = _to_signs(fingerprint)
        queries = np.concatenate([signs, signs * _MIRROR_SIGNS]).T
        for name, references in known.items():
            if (references @ queries >= _BIT_COUNT - 2 * _MAX_DISTANCE).any():
                overlap.setdefault(name, []).append(sample.name)
                break
    return overlap


def describe_overlap(overlap: Mapping[str, Sequence[str]], frame_count: int) -> str:
    """Return a sentence about the result `overlap` of `find_training_frames`."""
    sources = ", ".join(f"{len(names)} in {dataset}" for dataset, names in overlap.items())
    return (
        f"the model was trained on {sum(map(len, overlap.values()))} of these {frame_count} frames "
        f"or on near-duplicates of them ({sources}), so the scores overstate its accuracy"
    )


def _to_signs(data: bytes) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(-1, _BIT_COUNT)
    return bits.astype(np.float32) * 2 - 1
