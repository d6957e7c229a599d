"""Dataset validation before training: reports all errors and collects per-frame statistics."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.sensors.thermal import compute_robust_range
from spidermesh_ros.utils.parallel import prefetch_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.dataset import Dataset, Sample, Split, raise_dataset_errors
from spidermesh_training.data.overlap import compute_fingerprint

Role = Literal["train", "unlabelled", "val", "unused"]


class SampleStats(NamedTuple):
    """Statistics of one decoded frame."""

    label_pixels: np.ndarray  # pixel count of each of the 256 label values
    thermal_range: tuple[float, float] | None  # of 8-bit thermal only
    time_of_day: str | None
    fingerprint: bytes  # see `overlap`


class SplitUsage(NamedTuple):
    """A split and its role in a run. An `unused` split must not overlap the training frames."""

    name: str
    dataset: Dataset
    split: Split
    role: Role


def validate_dataset(usages: Sequence[SplitUsage], uses_thermal: bool) -> dict[Sample, SampleStats]:
    """Decode every frame that the run uses, and return its statistics.

    Frames of unused splits are only hashed to detect leakage, never decoded.

    Args:
        usages: The splits of all datasets, starting with one of the main dataset.
        uses_thermal: Whether the model has a thermal input, and so accepts frames without RGB.

    Raises:
        UserError: Lists every invalid frame and every frame leaked between splits.
    """

    def inspect_sample(job: tuple[SplitUsage, Sample]) -> SampleStats | UserError:
        usage, sample = job
        try:
            rgb, thermal, labels = usage.dataset.read_frame(sample)
            usage.dataset.read_boxes(sample)
        except UserError as error:
            return error
        if rgb is None and not uses_thermal:
            return UserError(f"{sample.image} has no RGB image, and this network needs one")
        if usage.role == "unlabelled" and (rgb is None or thermal is None):
            return UserError(f"{sample.image} is not a pair, which semi.unlabelled needs")
        counts = np.bincount([] if labels is None else labels.ravel(), minlength=256)
        is_8_bit = thermal is not None and thermal.dtype == np.uint8
        thermal_range = compute_robust_range(thermal) if thermal is not None and is_8_bit else None
        fingerprint = compute_fingerprint(rgb, thermal)
        return SampleStats(counts, thermal_range, sample.get_time_of_day(rgb), fingerprint)

    used = [usage for usage in usages if usage.role != "unused"]
    errors = [error for usage in used for error in usage.split.errors]
    jobs = [(usage, sample) for usage in used for sample in usage.split.samples]
    stats = {}
    results = track_progress(prefetch_map(inspect_sample, jobs, threads=4), "Checking", len(jobs))
    for result, (_, sample) in zip(results, jobs, strict=True):
        if isinstance(result, UserError):
            errors.append(str(result))
        else:
            stats[sample] = result
    raise_dataset_errors(usages[0].dataset.root, [*errors, *_find_leaks(usages)])
    return stats


def _find_leaks(usages: Sequence[SplitUsage]) -> Iterator[str]:
    """Return an error for each frame that is in both a training and a held-out split."""
    locations: defaultdict[str, dict[bool, str]] = defaultdict(dict)
    for usage in usages:
        is_training = usage.role in ("train", "unlabelled")
        for sample in usage.split.samples:
            # Compare by content, since two recordings may both number their frames from 0.
            origin = sample.origin and f"{usage.dataset.root} {sample.origin}"
            for identity in filter(None, (_hash_images(sample), origin)):
                locations[identity].setdefault(is_training, f"{usage.name} ({sample.image.name})")
    leaks = (" and ".join(by_role.values()) for by_role in locations.values() if len(by_role) > 1)
    return (f"one frame is in {leak}" for leak in dict.fromkeys(leaks))


def _hash_images(sample: Sample) -> str:
    digest = hashlib.sha256()
    for path in dict.fromkeys(filter(None, (sample.rgb, sample.thermal))):
        with prefix_errors(path):
            digest.update(path.read_bytes())
    return digest.hexdigest()
