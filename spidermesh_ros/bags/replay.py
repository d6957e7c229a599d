"""Replay of a bag through the node's camera rig, with the recording times as the clock."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from spidermesh_ros.bags.reader import Bag
from spidermesh_ros.bags.topics import CameraTopics
from spidermesh_ros.errors import Problem, ProblemCode, UserError
from spidermesh_ros.pipeline.diagnostics import find_problems
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.frames import CAMERAS, Camera, Pair
from spidermesh_ros.sensors.monitoring.health import has_identical_pixels
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.progress import track_progress

_DIAGNOSIS_PERIOD = 0.5  # seconds
_IMAGE_ERRORS = ProblemCode.UNDECODABLE, ProblemCode.OBSCURED


class RecordedHeader(NamedTuple):
    """A message's header, with the message's position in the bag."""

    stamp: Any
    frame_id: str
    message_index: int  # the index among its topic's messages
    log_time: int  # the recording time in nanoseconds


class Replay:
    """One pass over a bag's camera topics.

    Args:
        bag: The open bag.
        topics: The result of `CameraTopics.resolve_topics`.
        settings: The synchronization and `watch` parameters.
        camera_setup: Decides which image sizes may be fused.
    """

    def __init__(
        self, bag: Bag, topics: CameraTopics, settings: Settings, camera_setup: CameraSetup
    ) -> None:
        self.bag = bag
        named = zip(CAMERAS, (topics.rgb, topics.thermal), strict=True)
        self.camera_topics: dict[Camera, str] = {camera: topic for camera, topic in named if topic}
        pairer = Pairer(settings.slop, settings.thermal_offset, settings.timeout)
        self.rig = Rig(pairer, camera_setup, bool(topics.thermal), settings.watch)
        self.rig.freeze_timeout = settings.freeze_timeout
        self.current_time = 0.0  # seconds from the start of the bag to the last message read
        self.problems: dict[str, Problem] = {}  # all that the node would have reported, by key
        self.camera_errors: dict[str, str] = {}  # the texts of those that corrupt the images
        self.inconsistent_seconds: set[int] = set()  # those in which a camera was at fault
        pair_count = min(bag.counts[topic] for topic in self.camera_topics.values())
        self.pair_rate = pair_count / max(bag.duration, 1e-3)  # in Hz; that of the slower camera

    def read_pairs(self, description: str) -> Iterator[Pair]:
        """Yield what the node would segment, including single frames while a camera is lost.

        `description` labels the progress bar. Each frame's header is a `RecordedHeader`.
        """
        bag, rig, counts, diagnosis_time = self.bag, self.rig, Counter[str](), 0.0
        cameras = {topic: camera for camera, topic in self.camera_topics.items()}
        total = sum(bag.counts[topic] for topic in cameras)
        for topic, time, message in track_progress(bag.read_messages(cameras), description, total):
            now = self.current_time = (time - bag.start) / 1e9
            counts[topic] += 1
            if message is None:
                rig.receive_unreadable_message(cameras[topic], now)
                continue
            header = message.header
            message.header = RecordedHeader(header.stamp, header.frame_id, counts[topic] - 1, time)
            yield from rig.receive_image(cameras[topic], message, now)
            rig.sample_latest_pair()
            has_faulty_camera = any(item.camera for item in rig.inconsistencies.values())
            if has_faulty_camera and rig.uses_thermal and rig.watch_mode == "act":
                self.inconsistent_seconds.add(int(now))
            is_new = rig.inconsistencies.keys() - self.problems.keys()
            if is_new or now - diagnosis_time >= _DIAGNOSIS_PERIOD:
                diagnosis_time = now
                self._collect_problems()
        self._collect_problems()

    def read_complete_pairs(self, description: str) -> Iterator[Pair]:
        """Yield the pairs that have every selected camera; raise a UserError if there is none."""
        has_pairs = False
        for pair in self.read_pairs(description):
            if len(pair.frames) == len(self.camera_topics):
                has_pairs = True
                yield pair
        if not has_pairs:
            raise UserError(f"{self.bag.path} gave no pairs: {self.explain_unpaired_frames()}")

    def explain_unpaired_frames(self) -> str:
        """Return the likely causes for a command's user. A silent camera is the last resort."""
        problems = self.problems.values()
        causes = [p for p in problems if p.code is not ProblemCode.SILENT] or list(problems)
        text = "; ".join(problem.format_text(as_option=True) for problem in causes)
        return text or "the cameras' frames never coincide"

    def describe_drops(self) -> str:
        """Return the number of dropped frames by cause as text, which is empty without drops."""
        return ", ".join(f"{n} {cause.replace('_', ' ')}" for cause, n in self.rig.drops.items())

    def _collect_problems(self) -> None:
        for problem in find_problems(self.rig, self.camera_topics, self.current_time):
            # Every camera has frames in the bag, so one that has sent none yet is only late.
            if problem.code is not ProblemCode.NO_FRAMES:
                self.problems[problem.key] = problem
            if problem.key in self.rig.inconsistencies or problem.code in _IMAGE_ERRORS:
                self.camera_errors[problem.key] = problem.format_text(as_option=True)


def drop_repeated_frames(
    pairs: Iterable[Pair], skipped_counts: Counter[str] | None = None
) -> Iterator[Pair]:
    """Yield the pairs in which no camera repeats its image, as thermal does behind its shutter.

    The others are counted in `skipped_counts["repeated"]`.
    """
    last: Pair | None = None
    for pair in pairs:
        previous, last = last, pair
        frames = zip(pair.frames, previous.frames, strict=True) if previous else ()
        if not any(has_identical_pixels(new.image, old.image) for new, old in frames):
            yield pair
        elif skipped_counts is not None:
            skipped_counts["repeated"] += 1
