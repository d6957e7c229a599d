"""`bag segment`: the frame pipeline on a recording, with a new bag or a video as its output."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from spidermesh_ros.bags.obstacles import BagGeometry
from spidermesh_ros.bags.reader import open_bag
from spidermesh_ros.bags.replay import Replay
from spidermesh_ros.bags.sensor_topics import SensorTopics
from spidermesh_ros.bags.topics import NONE, CameraTopics
from spidermesh_ros.bags.writer import NODE_NAME, create_bag, create_message, create_text_message
from spidermesh_ros.classes import serialize_classes
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.media.video import VIDEO_SUFFIXES, VideoWriter
from spidermesh_ros.pipeline.frame_pipeline import FramePipeline, InferredFrame, run_inference
from spidermesh_ros.pipeline.geometry_stage import TOPICS
from spidermesh_ros.render.colors import OUTPUTS, parse_output_names, render_result_overlay
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.files import write_atomically
from spidermesh_ros.utils.output_directory import reject_existing_paths
from spidermesh_ros.utils.parallel import parallel_map

_LOGGER = logging.getLogger(__name__)
Output = TypeVar("Output")


def segment_bag(
    path: Path,
    topics: CameraTopics,
    sensors: SensorTopics,
    settings: Settings,
    outputs: str,
    output_path: Path,
) -> tuple[Counter[str], Replay]:
    """Write what the node would have published for a bag, without skipping any pair.

    Args:
        path: The bag.
        topics: The camera topics, as far as the user named them.
        sensors: The camera_info, lidar, depth and TF topics, as far as the user named them.
        settings: The node's parameters.
        outputs: The output names, separated by commas.
        output_path: A new bag, or a video file for the overlay.

    Returns:
        The number of results in each mode, and the replay, which has the cameras' problems.

    Raises:
        UserError: An input is invalid, `output_path` exists, or the bag has no usable frame.
    """
    reject_existing_paths(output_path)
    requested = parse_output_names(outputs, TOPICS).values()
    with open_bag(path) as bag:
        segmenter = Segmenter.load(**settings.get_segmenter_arguments(), throughput=True)
        if not segmenter.uses_thermal:
            topics = replace(topics, thermal=NONE)
        topics = topics.resolve_topics(bag)
        replay = Replay(bag, topics, settings, segmenter.camera_setup)
        pipeline = FramePipeline(
            replay.rig, replay.camera_topics, segmenter, settings.model, create_message, NODE_NAME
        )
        if output_path.suffix.lower() in VIDEO_SUFFIXES:
            return _write_video(replay, pipeline, output_path), replay
        geometry_topics = [topic for topic in requested if topic in TOPICS]
        geometry = BagGeometry(bag, sensors, topics.rgb or "", settings, geometry_topics)
        image_topics = [topic for topic in requested if topic in OUTPUTS]
        mode_counts = _write_bag(replay, pipeline, image_topics, geometry, output_path)
        for warning in dict.fromkeys(geometry.warnings.values()):
            _LOGGER.warning(warning)
        return mode_counts, replay


def _write_bag(
    replay: Replay, pipeline: FramePipeline, topics: list[str], geometry: BagGeometry, path: Path
) -> Counter[str]:
    def render_images(frame: InferredFrame) -> tuple[InferredFrame, list[tuple[str, Any]], float]:
        return frame, list(pipeline.create_image_messages(frame, topics)), frame.measure_latency()

    mode_counts, log_time = Counter[str](), 0
    with create_bag(path, replay.bag) as bag:
        for frame, outputs, latency in _process_pairs(replay, pipeline, render_images):
            log_time = max(log_time, *(f.header.log_time for f in frame.job.pair.frames))
            if not mode_counts:
                classes = create_text_message(serialize_classes(pipeline.segmenter.spec.classes))
                bag.write_message("classes", log_time, classes, latched=True)
            mode_counts[frame.job.pair.mode] += 1
            outputs += geometry.process_result(log_time, frame.create_geometry_input())
            status = pipeline.create_status_message(frame, latency, geometry.stage.problems)
            outputs.append(("status", status))
            for topic, message in outputs:
                bag.write_message(topic, log_time, message)
        for topic, message in geometry.flush_outputs(log_time):
            bag.write_message(topic, log_time, message)
    return mode_counts


def _write_video(replay: Replay, pipeline: FramePipeline, path: Path) -> Counter[str]:
    def render_overlay(frame: InferredFrame) -> tuple[str, Any]:
        classes = pipeline.segmenter.spec.classes
        return frame.job.pair.mode, render_result_overlay(frame.result, classes)

    mode_counts, rate = Counter[str](), round(min(max(replay.pair_rate, 1), 120), 2)
    with write_atomically(path) as partial, closing(VideoWriter(partial, rate)) as video:
        for mode, overlay in _process_pairs(replay, pipeline, render_overlay):
            video.write(overlay)
            mode_counts[mode] += 1
    return mode_counts


def _process_pairs(
    replay: Replay, pipeline: FramePipeline, render: Callable[[InferredFrame], Output]
) -> Iterator[Output]:
    """Run inference and `render` on several threads, and yield the outputs in order."""
    pairs, output = replay.read_pairs("Segmenting"), None
    jobs = (pipeline.create_job(pair, replay.current_time, time.monotonic()) for pair in pairs)
    for output in parallel_map(lambda job: render(run_inference(job)), jobs):
        yield output
    if output is None:
        raise UserError(f"the bag gave nothing to segment: {replay.explain_unpaired_frames()}")
