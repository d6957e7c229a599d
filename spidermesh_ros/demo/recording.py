"""The demo's outputs: a video, a mosaic image and a summary of frame rate and latency."""

import time
from collections import Counter
from pathlib import Path

import numpy as np

from spidermesh_ros.classes import Classes
from spidermesh_ros.demo.viewer import ViewedFrame
from spidermesh_ros.media.images import write_image
from spidermesh_ros.media.video import VideoWriter
from spidermesh_ros.render.mosaic import render_mosaic, render_titled_tile
from spidermesh_ros.render.top_view import render_top_view

MOSAIC_FILENAME, VIDEO_FILENAME = "mosaic.png", "demo.mp4"
_TOP_VIEW_WIDTH = 480


class Recording:
    """Writes frames to a video of `rate` Hz in `directory`, and collects their statistics."""

    def __init__(self, directory: Path, rate: float) -> None:
        self._mosaic_path = directory / MOSAIC_FILENAME
        self.modes: Counter[str] = Counter()
        self.arrival_times: list[float] = []
        self.latencies: list[float] = []
        self._video = VideoWriter(directory / VIDEO_FILENAME, rate)
        self._mosaic: np.ndarray | None = None

    def add_frame(self, frame: ViewedFrame, classes: Classes) -> None:
        """Append the mosaic of `frame` to the video, with a top view if it has markers."""
        rgb, thermal = frame.images.get("rgb"), frame.images.get("thermal")
        demands = frame.images.get("demand/rgb"), frame.images.get("demand/thermal")
        mosaic = render_mosaic(rgb, thermal, frame.images["overlay"], demands, classes)
        if frame.markers is not None:
            size = len(mosaic), _TOP_VIEW_WIDTH
            note = "arrows: relative velocity" if frame.scan else "no scan: no road class"
            top_view = render_top_view(frame.scan, frame.markers, size)
            tile = render_titled_tile(top_view, f"From above ({note})", size=size)
            mosaic = np.hstack([mosaic, tile])
        self._video.write(mosaic)
        if frame.mode == "fused" or not self.modes["fused"]:
            self._mosaic = mosaic
        self.modes[frame.mode] += 1
        self.arrival_times.append(time.monotonic())
        self.latencies.append(frame.latency)

    def close(self) -> None:
        """Close the video and write the last fused mosaic, or the last one if none was fused."""
        self._video.close()
        if self._mosaic is not None:
            write_image(self._mosaic_path, self._mosaic)

    @property
    def duration(self) -> float:
        """The time in seconds between the arrival of the first and the last frame."""
        return self.arrival_times[-1] - self.arrival_times[0] if self.arrival_times else 0.0

    def format_summary(self) -> str:
        """Return two lines with the frame count, frame rate, modes and latency percentiles."""
        count, elapsed = len(self.arrival_times), self.duration
        median, p95 = 1000 * np.percentile(self.latencies, (50, 95))
        modes = ", ".join(f"{frames} {mode}" for mode, frames in self.modes.items())
        return (
            f"{count} frames at {(count - 1) / elapsed if elapsed else 0:.1f} Hz ({modes})\n"
            f"Latency from camera to labels: median {median:.0f} ms, 95th percentile {p95:.0f} ms"
        )
