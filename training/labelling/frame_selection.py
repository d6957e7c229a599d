"""Frame selection: near-duplicate removal, and active learning by uncertainty and diversity."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import cv2
import numpy as np

from spidermesh_ros.media.images import read_cameras
from spidermesh_ros.sensors.frames import Pair
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.evaluation.scoring import NamedLabeller
from spidermesh_training.labelling.manifest import ExtractedDataset

_THUMBNAIL_SIZE = (32, 24)
_FULL_RANGE = ThermalHandling(trained_range=(25, 230))
# A pair is distinct if a thumbnail's mean difference exceeds _MEAN_CHANGE grey levels, or if
# _LARGE_CELLS of its pixels, about the area of a person, differ by more than _LARGE_CHANGE.
_MEAN_CHANGE = 6
_LARGE_CHANGE, _LARGE_CELLS = 25, 6
_VAL_FRACTION = 0.2


def drop_near_duplicates(pairs: Iterable[Pair], skipped: Counter[str]) -> Iterator[Pair]:
    """Yield the `pairs` that differ from the last one yielded; count the others in `skipped`."""
    last_kept = None
    for pair in pairs:
        current = create_thumbnails(pair.reference_frame.image, pair.images[1])
        change = np.full_like(current, 255) if last_kept is None else np.abs(current - last_kept)
        large_cells = (change > _LARGE_CHANGE).sum((1, 2))
        if change.mean((1, 2)).max() > _MEAN_CHANGE or large_cells.max() >= _LARGE_CELLS:
            last_kept = current
            yield pair
        else:
            skipped["near-duplicate"] += 1


def create_thumbnails(rgb: np.ndarray, thermal: np.ndarray | None) -> np.ndarray:
    """Return 2x24x32 float32 grey thumbnails of both cameras; a missing `thermal` is black."""
    step = max(1, len(rgb) // 120)
    greys = [rgb[::step, ::step, 1], np.zeros((1, 1))]
    if thermal is not None:
        step = max(1, len(thermal) // 120)
        greys[1] = _FULL_RANGE.to_uint8(thermal[::step, ::step])
    images = (grey.astype(np.float32) for grey in greys)
    return np.array([cv2.resize(i, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for i in images])


def select_frames_to_label(
    data: ExtractedDataset, sources: Collection[str], count: int, model: NamedLabeller
) -> None:
    """Keep the `count` most informative unlabelled frames of `sources` in train and val.

    About a fifth of them are val frames. The other train frames move to "unlabelled", and the other
    val frames to "spare". The confidence of `model` gives a frame's uncertainty.
    """
    names = [name for name in data.names if data.manifest.frames[name].source in sources]
    splits = {name: data.manifest.frames[name].side for name in names if not data.is_labelled(name)}
    train, val = ([name for name in splits if splits[name] == split] for split in ("train", "val"))
    labelled = [name for name in data.names if data.is_labelled(name)]

    def describe_frame(name: str) -> tuple[np.ndarray, float]:
        sample = data.get_sample(name)
        rgb, thermal = read_cameras(sample.image, sample.thermal)
        images = create_thumbnails(rgb, thermal)
        descriptor = [cv2.resize(image, (16, 12), interpolation=cv2.INTER_AREA) for image in images]
        # Uncertainty is ignored for val, which must be representative of the whole recording.
        if splits.get(name) != "train":
            return np.ravel(descriptor), 1.0
        return np.ravel(descriptor), 1 - model(rgb, thermal).confidence.mean() / 256

    all_names = [*labelled, *train, *val]
    results = track_progress(parallel_map(describe_frame, all_names), "Choosing", len(all_names))
    features = dict(zip(all_names, results, strict=True))
    val_count = min(len(val), max(round(count * _VAL_FRACTION), count > 1, count - len(train)))
    chosen = set()
    for split, group, quota in (("train", train, count - val_count), ("val", val, val_count)):
        known = [features[name][0] for name in labelled if data.get_split_name(name) == split]
        if group:
            descriptors = np.array([features[name][0] for name in group])
            uncertainties = np.array([features[name][1] for name in group])
            indexes = select_informative_frames(descriptors, uncertainties, known, quota)
            chosen |= {group[index] for index in indexes}
    for name, split in splits.items():
        fallback = "unlabelled" if split == "train" else "spare"
        data.move_frame(name, split if name in chosen else fallback)


def select_informative_frames(
    descriptors: np.ndarray, uncertainties: np.ndarray, known: Sequence[np.ndarray], count: int
) -> list[int]:
    """Greedily select up to `count` frames, and return their indexes in order of selection.

    Each step takes the frame with the largest product of its uncertainty and its distance to the
    nearest frame that is selected or `known`.

    Args:
        descriptors: NxD feature vectors of the candidate frames.
        uncertainties: N non-negative weights.
        known: The descriptors of the frames that are already labelled.
    """
    distances = np.full(len(descriptors), 1e9)
    for descriptor in known:
        distances = np.minimum(distances, np.linalg.norm(descriptors - descriptor, axis=1))
    selected: list[int] = []
    for _ in range(min(count, len(descriptors))):
        scores = uncertainties * distances
        scores[selected] = -1
        selected.append(int(scores.argmax()))
        descriptor = descriptors[selected[-1]]
        distances = np.minimum(distances, np.linalg.norm(descriptors - descriptor, axis=1))
    return selected
