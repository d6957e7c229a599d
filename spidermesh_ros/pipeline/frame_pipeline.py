"""The stages from a synchronized pair to its image messages, its status and its geometry input."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from spidermesh_ros.errors import Problem
from spidermesh_ros.inference.result import Result
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.pipeline import messages
from spidermesh_ros.pipeline.diagnostics import find_problems
from spidermesh_ros.pipeline.geometry_stage import GeometryInput
from spidermesh_ros.render.colors import OUTPUTS, create_palette
from spidermesh_ros.sensors.frames import Camera, Pair
from spidermesh_ros.sensors.rig import OutputMetadata, Rig


class FrameJob(NamedTuple):
    """A pair, with a snapshot of all state that its outputs need on other threads."""

    pair: Pair
    metadata: OutputMetadata
    problems: list[Problem]  # of the cameras
    segmenter: Segmenter  # the rig checked the pair against this one's registration
    model_name: str
    start_time: float  # the `time.monotonic()` from which the latency is measured


class InferredFrame(NamedTuple):
    """A job and its result."""

    job: FrameJob
    result: Result
    inference_time: float  # seconds

    def measure_latency(self) -> float:
        """Return the seconds since the job's start time."""
        return time.monotonic() - self.job.start_time

    def create_geometry_input(self) -> GeometryInput:
        """Return what `GeometryStage` needs of this frame."""
        segmenter, (_, frame_id, stamp) = self.job.segmenter, self.job.metadata
        colors = create_palette(segmenter.spec.classes, vivid=True)
        return GeometryInput(self.result, segmenter.classes, colors, stamp, frame_id)


def run_inference(job: FrameJob) -> InferredFrame:
    """Segment the job's pair, on any thread."""
    start_time = time.monotonic()
    result = job.segmenter(*job.pair.images, job.metadata.rgb_size)
    return InferredFrame(job, result, time.monotonic() - start_time)


@dataclass
class FramePipeline:
    """The stages before and after `run_inference`. It has no threads and no transport.

    Call `create_job` on the thread that feeds the rig, and the other methods on any thread.
    `segmenter` and `model_name` may be replaced between jobs.
    """

    rig: Rig
    camera_topics: dict[Camera, str]
    segmenter: Segmenter
    model_name: str
    create_message: messages.MessageFactory
    node_name: str

    def create_job(self, pair: Pair, now: float, start_time: float) -> FrameJob:
        """Return the job for a pair that the rig has just emitted.

        Args:
            pair: The frames.
            now: The current time on the rig's clock, in seconds.
            start_time: The `time.monotonic()` from which the latency is measured.
        """
        problems = list(find_problems(self.rig, self.camera_topics, now))
        metadata = self.rig.get_output_metadata(pair)
        return FrameJob(pair, metadata, problems, self.segmenter, self.model_name, start_time)

    def create_image_messages(
        self, frame: InferredFrame, topics: Iterable[str]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the topic and Image of each of `topics` that the model has, one at a time."""
        header = self._create_header(frame)
        for topic in topics:
            image = OUTPUTS[topic](frame.result, frame.job.segmenter.spec.classes)
            if image is not None:
                yield topic, messages.create_image_message(self.create_message, header, image)

    def create_status_message(
        self, frame: InferredFrame, latency: float, other_problems: Iterable[Problem]
    ) -> Any:
        """Return the DiagnosticArray for `~/status`: WARN with a problem or a missing camera.

        Args:
            frame: The frame that the status describes.
            latency: The seconds from the job's start until its images were complete.
            other_problems: The current problems beside those of the cameras.
        """
        job, pair = frame.job, frame.job.pair
        values = {
            "mode": pair.mode,
            "rgb": bool(pair.rgb),
            "thermal": bool(pair.thermal),
            "model": job.model_name,
            "demand_maps": frame.result.has_demand_maps,
            "latency_ms": 1000 * latency,
            "inference_ms": 1000 * frame.inference_time,
        }
        problems = [*job.problems, *other_problems]
        is_degraded = problems or (job.segmenter.uses_thermal and pair.mode != "fused")
        level = messages.WARN if is_degraded else messages.OK
        status = messages.Status(self.node_name, level, pair.mode, values, problems)
        return status.create_message(self.create_message, self._create_header(frame))

    def _create_header(self, frame: InferredFrame) -> Any:
        _, frame_id, stamp = frame.job.metadata
        return messages.create_header_message(self.create_message, stamp, frame_id)
