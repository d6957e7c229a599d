"""The `bag extract` command: writing a bag's RGB-thermal pairs as the files of a data set."""

import hashlib
import itertools
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.bags.reader import Bag, open_bag
from spidermesh_ros.bags.replay import Replay, drop_repeated_frames
from spidermesh_ros.bags.topics import CameraTopics, describe_topic
from spidermesh_ros.classes import ClassFile, find_class_file
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import encode_image, read_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.sensors.camera_setup import CameraSetup, open_camera_setup
from spidermesh_ros.sensors.frames import Pair, get_stamp_nanoseconds
from spidermesh_ros.sensors.registration import read_registration
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.files import annotate_write_errors, expand_user_path
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_training.labelling.frame_selection import drop_near_duplicates
from spidermesh_training.labelling.manifest import Entry, ExtractedDataset, SplitName

_BLOCK_COUNT = 5  # time blocks per cycle, the last of which is val
_MAX_BLOCK_DURATION, _MAX_GAP = 30.0, 3.0  # seconds
_MONITOR_DELAY = 4  # seconds that the consistency monitor needs at most to detect an error


class Extraction(NamedTuple):
    """The result of extracting one bag."""

    bag: Path
    source: str  # the bag's identifier in the data set
    pair_count: int
    skipped_summary: str  # the numbers of skipped frames by cause, as text
    camera_errors: list[str]


def extract_bags(
    paths: Sequence[Path],
    topics: CameraTopics,
    settings: Settings,
    classes: str | None,
    keep_all: bool,
    out: Path,
) -> tuple[ExtractedDataset, list[Extraction]]:
    """Extract the frame pairs of the bags at `paths` into the data set at `out`.

    Nothing is written until every bag is open and its camera topics are resolved.

    Args:
        settings: The node's pairing, registration and thermal scaling settings.
        classes: A class list's name or file, or None for the classes of `settings.model`.
        keep_all: Keep repeated and near-duplicate frames too.

    Returns:
        The data set, and one result per bag.

    Raises:
        UserError: A bag is unreadable or has no pairs, or `out` holds incompatible data.
    """
    model_classes = ClassFile(classes=ModelFile.open(settings.model).spec.classes)
    class_file = find_class_file(classes) if classes else model_classes
    camera_setup = open_camera_setup(settings.registration, **settings.camera_arguments)
    with ExitStack() as stack:
        bags = [stack.enter_context(open_bag(path)) for path in paths]
        resolved = [topics.resolve_topics(bag) for bag in bags]
        scaling = _resolve_scaling(settings, bags[0], resolved[0])
        data = ExtractedDataset.create(out, class_file, require_classes=bool(classes))
        data.record_scaling(scaling)
        extractors = [
            _Extractor(bag, bag_topics, settings, camera_setup, data)
            for bag, bag_topics in zip(bags, resolved, strict=True)
        ]
        return data, [extractor.extract_pairs(keep_all) for extractor in extractors]


def _resolve_scaling(settings: Settings, bag: Bag, topics: CameraTopics) -> dict[str, Any]:
    """Return the thermal scaling overrides with which training scales frames as the node does."""
    changes = settings.thermal_changes
    if changes and topics.thermal and describe_topic(bag, topics.thermal).is_8_bit:
        changes["scale_8_bits"] = True
        ThermalHandling(**changes).check_8_bits()
    return changes


class _Extractor:
    """Extracts one bag into a data set."""

    def __init__(
        self,
        bag: Bag,
        topics: CameraTopics,
        settings: Settings,
        camera_setup: CameraSetup,
        data: ExtractedDataset,
    ) -> None:
        self._bag, self._topics, self._settings, self._data = bag, topics, settings, data
        self._camera_setup = camera_setup

    def extract_pairs(self, keep_all: bool) -> Extraction:
        """Write the pairs and save the manifest; skip duplicates unless `keep_all` is set."""
        source, replay, skipped = self._choose_source_id(), self._create_replay(), Counter[str]()
        pairs = self._read_valid_pairs(replay, skipped)
        if not keep_all:
            pairs = drop_near_duplicates(drop_repeated_frames(pairs, skipped), skipped)
        self._data.manifest.sources[source] = self._describe_source() | {"all": keep_all}
        jobs = (self._add_entry(pair, source, 1 / replay.pair_rate) for pair in pairs)
        try:
            count = sum(1 for _ in parallel_map(self._write_pair, jobs))
        finally:
            self._data.save_manifest()
        causes = [f"{number} {cause}" for cause, number in skipped.items()]
        summary = ", ".join(filter(None, [*causes, replay.describe_drops()]))
        return Extraction(self._bag.path, source, count, summary, [*replay.camera_errors.values()])

    def _read_valid_pairs(self, replay: Replay, skipped: Counter[str]) -> Iterator[Pair]:
        """Yield the pairs that are not near a camera error, and count the others in `skipped`.

        The consistency monitor runs in a first pass, because an error begins before it is detected.
        """
        first_pass = self._create_replay()
        if self._topics.thermal and self._settings.watch == "act":
            deque(first_pass.read_pairs("Checking"), maxlen=0)
        delays = range(_MONITOR_DELAY + 1)
        excluded_seconds = {
            second - delay for second in first_pass.inconsistent_seconds for delay in delays
        }
        is_empty = True
        for pair in replay.read_complete_pairs("Extracting"):
            if int(pair.reference_frame.arrival) in excluded_seconds:
                skipped["near a camera error"] += 1
            else:
                is_empty = False
                yield pair
        if is_empty:
            raise UserError(f"{self._bag.path} has no pairs: {replay.explain_unpaired_frames()}")

    def _create_replay(self) -> Replay:
        return Replay(self._bag, self._topics, self._settings, self._camera_setup)

    def _describe_source(self) -> dict[str, object]:
        registration = self._settings.registration
        if read_registration(registration):
            registration = expand_user_path(registration).read_text(errors="replace")
        pairing = self._settings.model_dump(include={"slop", "thermal_offset", "timeout"})
        camera = self._settings.model_dump(
            include={*self._settings.camera_arguments}, exclude_defaults=True
        )
        location = {"bag": str(self._bag.path.resolve()), **asdict(self._topics)}
        return location | pairing | camera | {"registration": registration or None}

    def _choose_source_id(self) -> str:
        """Return a hash that identifies the recording, even after the bag is moved or renamed.

        No text from the bag, such as a topic name, becomes part of a file name.
        """
        _, time, message = next(self._bag.read_messages([self._topics.rgb or ""]))
        pixels = b"" if message is None else bytes(message.data)
        digest = hashlib.sha256(f"{time} {self._topics.rgb}".encode() + pixels).hexdigest()[:8]
        # Two simulator runs may have the same first frame and differ only in later frames.
        names = itertools.chain([digest], (f"{digest}-{n}" for n in itertools.count(2)))
        return next(name for name in names if not self._is_another_recording(name))

    def _is_another_recording(self, source: str) -> bool:
        if not self._data.has_source_frames(source):
            return False
        pairs = self._create_replay().read_complete_pairs("Comparing")
        return any(self._differs_from_stored(pair, source) for pair in pairs)

    def _differs_from_stored(self, pair: Pair, source: str) -> bool:
        """Return whether the data set holds a different image under the name of `pair`."""
        data, name = self._data, _format_frame_name(pair, source)
        if not data.get_split_name(name):
            return False
        entry = data.manifest.frames.get(name)
        if entry is None or entry.rgb_checksum is None:
            path = data.get_sample(name).rgb
            return path is None or not np.array_equal(read_image(path), pair.reference_frame.image)
        if entry.rgb_checksum != _compute_checksum(pair.reference_frame.image):
            return True
        # With another topic or offset, the same recording is paired with another thermal frame.
        same_topic = data.manifest.sources[source]["thermal"] == self._topics.thermal
        thermal = pair.thermal
        if thermal and same_topic and get_stamp_nanoseconds(thermal.header) == entry.thermal_stamp:
            return entry.thermal_checksum != _compute_checksum(thermal.image)
        return False

    def _add_entry(self, pair: Pair, source: str, period: float) -> tuple[Pair, dict[str, Path]]:
        """Add `pair` to the manifest; return it with the paths to write, never a stored RGB's."""
        data, name = self._data, _format_frame_name(pair, source)
        old, rgb = data.manifest.frames.get(name), pair.reference_frame
        split = old.side if old else choose_split(rgb.arrival, self._bag.duration, period)
        data.manifest.frames[name] = entry = Entry(
            source=source,
            side=split,
            rgb_stamp=get_stamp_nanoseconds(rgb.header),
            rgb_checksum=_compute_checksum(rgb.image),
            thermal_stamp=None,
            model_labelled=old.model_labelled if old else [],
        )
        stored_split, paths = data.get_split_name(name), {}
        if pair.thermal:
            entry.thermal_stamp = get_stamp_nanoseconds(pair.thermal.header)
            entry.thermal_checksum = _compute_checksum(pair.thermal.image)
            suffix = ".png" if pair.thermal.image.dtype.kind == "u" else ".tiff"
            paths["thermal"] = data.get_output_path(name, stored_split or split, "thermal", suffix)
        if not stored_split:
            paths["rgb"] = data.get_output_path(name, split, "rgb")
        return pair, paths

    def _write_pair(self, job: tuple[Pair, dict[str, Path]]) -> None:
        pair, paths = job
        rgb = pair.reference_frame.image
        if pair.thermal:
            registered = self._camera_setup.register_thermal(pair.thermal.image, rgb.shape[:2])
            _write_image(paths["thermal"], registered.thermal)
        if "rgb" in paths:
            _write_image(paths["rgb"], rgb)


def choose_split(seconds: float, duration: float, period: float) -> SplitName:
    """Assign a frame to a split by time: every fifth block of the recording is "val".

    Frames in a gap before and after each val block are "spare", so that "train" has no neighbours
    of val frames.

    Args:
        seconds: The frame's time since the start of the bag.
        duration: The bag's duration in seconds.
        period: The interval between pairs in seconds.
    """
    block = min(_MAX_BLOCK_DURATION, max(duration, 1e-9) / _BLOCK_COUNT)
    gap = min(block * 1.5, max(min(_MAX_GAP, block / 2), 1.5 * period))
    cycle, offset = divmod(seconds, _BLOCK_COUNT * block)
    val_start = (_BLOCK_COUNT - 1) * block
    if offset >= val_start:
        return "val"
    return "spare" if offset > val_start - gap or (cycle and offset < gap) else "train"


def _format_frame_name(pair: Pair, source: str) -> str:
    return f"{source}_{pair.reference_frame.header.message_index:06}"


def _compute_checksum(image: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(image).data)


def _write_image(path: Path, image: np.ndarray) -> None:
    """Write `image` through a rename, so an interruption leaves no partial file.

    Unlike `write_atomically`, it does not sync to disk, which would be slow for every frame.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}")
    with annotate_write_errors(path):
        temporary.write_bytes(encode_image(image, path.suffix))
    temporary.replace(path)
