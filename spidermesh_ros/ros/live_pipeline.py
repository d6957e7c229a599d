"""The frame pipeline on DDS: the subscriptions and threads that exist while the node is active."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from rclpy.node import Node

from spidermesh_ros.errors import Problem, ProblemCode
from spidermesh_ros.pipeline.diagnostics import ERROR_DISPLAY_TIME, NO_INPUT, get_mode
from spidermesh_ros.pipeline.frame_pipeline import FramePipeline, InferredFrame, run_inference
from spidermesh_ros.pipeline.geometry_problems import GEOMETRY_CODES
from spidermesh_ros.pipeline.geometry_stage import TOPICS
from spidermesh_ros.pipeline.output_monitor import OutputMonitor
from spidermesh_ros.render.colors import OUTPUTS
from spidermesh_ros.ros.geometry_worker import GeometryWorker
from spidermesh_ros.ros.messages import create_message
from spidermesh_ros.ros.monitored_publishers import MonitoredPublishers
from spidermesh_ros.ros.subscriptions import (
    QosMatchingSubscription,
    create_pairer,
    get_image_message_type,
)
from spidermesh_ros.ros.worker import ModelLoader, Worker
from spidermesh_ros.sensors.frames import CAMERAS, Camera
from spidermesh_ros.sensors.monitoring.consistency import ConsistencyMonitor
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import FrameRateEstimator
from spidermesh_ros.settings import Settings


class LivePipeline:
    """Feed `FramePipeline` from the camera topics, and publish the outputs that have subscribers.

    Call all methods on the executor's thread. Times are seconds of `time.monotonic()`.
    """

    def __init__(
        self, node: Node, publishers: MonitoredPublishers, loader: ModelLoader, settings: Settings
    ) -> None:
        self._node, self._publishers, self._settings = node, publishers, settings
        segmenter, name = loader.segmenter, node.get_fully_qualified_name()
        self.rig = Rig(create_pairer(settings), segmenter.camera_setup, segmenter.uses_thermal)
        self.topics = {c: node.resolve_topic_name(self._get_topic_name(c)) for c in CAMERAS}
        self._pipeline = FramePipeline(
            self.rig, self.topics, segmenter, loader.settings.model, create_message, name
        )
        self.start_time, self.result_count = time.monotonic(), 0
        self.node_problems: list[Problem] = []  # all but the cameras', as last diagnosed
        self._output_rate = FrameRateEstimator()
        self._timings: deque[tuple[float, float]] = deque(maxlen=200)  # latency, inference time
        self._subscriptions: dict[Camera, QosMatchingSubscription] = {}
        self._monitor = publishers.monitor = OutputMonitor()
        self._geometry = GeometryWorker(node, publishers, self.topics["rgb"])
        self._worker = Worker(run_inference, self._publish_outputs)
        try:
            self.apply_settings(loader, settings)
        except Exception:
            self.close()
            raise

    def apply_settings(self, loader: ModelLoader, settings: Settings) -> None:
        """Adopt the current settings and model, and match the subscriptions to the ROS graph."""
        rig, segmenter = self.rig, loader.segmenter
        if settings.sync_policy != "nearest" and settings.slop != self._settings.slop:
            rig.pairer = create_pairer(settings)
        self._pipeline.segmenter, self._pipeline.model_name = segmenter, loader.settings.model
        if rig.camera_setup is not segmenter.camera_setup:
            rig.consistency_monitor = ConsistencyMonitor()
        self._settings, rig.watch_mode = settings, settings.watch
        rig.camera_setup, rig.uses_thermal = segmenter.camera_setup, segmenter.uses_thermal
        rig.pairer.slop, rig.pairer.thermal_offset = settings.slop, settings.thermal_offset
        for estimator in rig.pairer.rate_estimators.values():
            estimator.fixed_timeout = settings.timeout
        rig.freeze_timeout = settings.freeze_timeout
        self._worker.max_rate = self._monitor.max_rate = settings.max_rate
        self._monitor.max_age = settings.max_result_age
        self._monitor.retain_outputs(self._publishers.select_subscribed_topics(TOPICS))

        for unused in self._subscriptions.keys() - rig.cameras:
            self._subscriptions.pop(unused).close()
        for camera in rig.cameras:
            if camera not in self._subscriptions:
                message_type = get_image_message_type(self.topics[camera])
                topic, callback = self._get_topic_name(camera), partial(self._receive_image, camera)
                subscription = QosMatchingSubscription(self._node, message_type, topic, callback)
                self._subscriptions[camera] = subscription
            self._subscriptions[camera].match_publishers()
            rig.streams[camera].publishers = self._subscriptions[camera].publishers
        self._geometry.apply_settings(settings)

    def close(self) -> None:
        """Stop the threads and destroy the subscriptions."""
        self._worker.close()
        self._geometry.close()
        while self._subscriptions:
            self._subscriptions.popitem()[1].close()

    def is_failing(self, now: float) -> bool:
        """Return whether an output has stalled, or inference has failed and not recovered."""
        is_stalled = bool(self._monitor.find_stalled_outputs(now))
        return is_stalled or not self._worker.is_alive or self._has_unrecovered_failure()

    def find_worker_problems(self, now: float) -> list[Problem]:
        """Return the problems of the inference and geometry threads, and of their outputs."""
        if get_mode(self.rig, now) == NO_INPUT:
            self._monitor.reset_timeouts()
        inference = list(self._find_inference_problems(now))
        geometry = list(self._geometry.find_problems(now))
        # A geometry problem explains a stalled output only while that thread still finishes frames.
        is_geometry_live = now - self._geometry.last_result_time < self._monitor.stall_timeout
        has_other_cause = bool(inference or (geometry and is_geometry_live))
        return [*inference, *geometry, *self._monitor.find_problems(now, has_other_cause)]

    def _find_inference_problems(self, now: float) -> Iterator[Problem]:
        failure = self._worker.last_failure
        if failure and (now - failure.time < ERROR_DISPLAY_TIME or self._has_unrecovered_failure()):
            yield Problem(ProblemCode.INFERENCE_FAILED, f"inference failed: {failure.message}")
        if not self._worker.is_alive:
            message = "the inference thread has died; deactivate and activate the node"
            yield Problem(ProblemCode.WORKER_DIED, message)

    def collect_metrics(self, now: float) -> dict[str, object]:
        """Return the rates, latencies and drop counts under their `/diagnostics` keys."""
        rig, worker = self.rig, self._worker
        values: dict[str, object] = {}
        for camera in rig.cameras:
            values[f"{camera}_topic"] = self.topics[camera]
            values[f"{camera}_rate_hz"] = rig.input_rates[camera].get_rate(now)
        values |= {"slop": rig.pairer.slop, "thermal_offset": rig.pairer.thermal_offset}
        values["alignment"] = rig.consistency_monitor.alignment
        values |= {"output_rate_hz": self._output_rate.get_rate(now), "results": self.result_count}
        if timings := self._timings.copy():
            latency, inference = 1000 * np.array(timings).T
            values |= {f"latency_p{p}_ms": float(np.percentile(latency, p)) for p in (50, 95, 99)}
            values["inference_p50_ms"] = float(np.median(inference))
        if (offset := rig.pairer.measured_offset) is not None:
            values["stamp_offset_s"] = offset
        drops = {"superseded": worker.superseded_count, "inference_failed": worker.failure_count}
        drops["stale"] = self._monitor.stale_count
        return values | {f"dropped_{cause}": count for cause, count in (drops | rig.drops).items()}

    def _has_unrecovered_failure(self) -> bool:
        failure, result_times = self._worker.last_failure, self._output_rate.arrivals
        return failure is not None and (not result_times or result_times[-1] < failure.time)

    def _get_topic_name(self, camera: Camera) -> str:
        """Return the input topic. As in image_transport, `/compressed` follows the remapping."""
        if not getattr(self._settings, f"{camera}_compressed"):
            return f"{camera}/image"
        topic = self._node.resolve_topic_name(f"{camera}/image")
        return topic if topic.endswith(("/compressed", "/zstd")) else f"{topic}/compressed"

    def _receive_image(self, camera: Camera, message: Any) -> None:
        now = time.monotonic()
        for pair in self.rig.receive_image(camera, message, now):
            arrival = max(frame.arrival for frame in pair.frames)
            self._monitor.add_input(now)
            self._worker.submit_job(self._pipeline.create_job(pair, now, arrival))
        self.rig.sample_latest_pair()

    def _publish_outputs(self, frame: InferredFrame) -> None:
        """Publish one frame's images and status, on the worker's delivery thread."""
        pipeline, publishers = self._pipeline, self._publishers
        job = frame.job
        if not self._monitor.add_result(job.metadata.stamp, job.start_time, time.monotonic()):
            return
        for output in pipeline.create_image_messages(
            frame, publishers.select_subscribed_topics(OUTPUTS)
        ):
            publishers.publish_message(*output)
        latency, now = frame.measure_latency(), time.monotonic()
        if self._geometry.has_subscribers:
            publish_status = partial(self._publish_status, frame, latency)
            self._geometry.submit_result(frame.create_geometry_input(), publish_status)
        else:
            self._publish_status(frame, latency, [])
        self._timings.append((latency, frame.inference_time))
        self._output_rate.add_frame(now, now)
        self.result_count += 1

    def _publish_status(
        self, frame: InferredFrame, latency: float, geometry_problems: list[Problem]
    ) -> None:
        """Publish a frame's status, with its own geometry problems for the last diagnosed ones."""
        if self._publishers.select_subscribed_topics(["status"]):
            others = [p for p in self.node_problems if p.code not in GEOMETRY_CODES]
            status = self._pipeline.create_status_message(
                frame, latency, [*geometry_problems, *others]
            )
            self._publishers.publish_message("status", status)
