"""Inference on image files, image directories and videos."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.media.images import pair_directories, read_cameras, read_thermal, write_image
from spidermesh_ros.media.video import VIDEO_SUFFIXES, VideoReader, VideoWriter, pair_videos
from spidermesh_ros.render.colors import OUTPUTS, parse_output_names
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.output_directory import replace_outputs
from spidermesh_ros.utils.parallel import parallel_map, prefetch_map
from spidermesh_ros.utils.progress import track_progress

_VIDEO_FILENAME = "overlay.mp4"
NamedFrame = tuple[str, np.ndarray | None, np.ndarray | None]


@dataclass(frozen=True)
class Source:
    """An input to `write_predictions`.

    Attributes:
        frames: Returns an iterator of (name, RGB image or None, thermal image or None).
        length: The number of frames.
        paths: The input directories or videos, which the output must not replace.
        video_rate: The frame rate in Hz, or None if the input is not a video.
    """

    frames: Callable[[], Iterator[NamedFrame]]
    length: int
    paths: set[Path]
    video_rate: float | None = None


def open_source(rgb: Path | None, thermal: Path | None, thermal_offset: float = 0) -> Source:
    """Open two images, two directories or two videos; either `rgb` or `thermal` may be None.

    `thermal_offset` is added to the times of thermal frames, in seconds.

    Raises:
        UserError: If both are None, a path does not exist, or the inputs cannot be paired.
    """
    paths = [path for path in (rgb, thermal) if path]
    if not paths:
        raise UserError("specify an RGB input, a thermal input or both")
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
    if len({_get_input_type(path) for path in paths}) > 1:
        raise UserError(f"{rgb} and {thermal} must be two images, two directories or two videos")
    if _get_input_type(paths[0]) == "video":
        return _open_videos(rgb, thermal, thermal_offset)
    if _get_input_type(paths[0]) == "image":
        return _open_images({paths[0].stem: (rgb, thermal)})
    return _open_images(pair_directories(rgb, thermal, thermal_offset, keep_unpaired=True))


def _get_input_type(path: Path) -> str:
    if path.is_dir():
        return "directory"
    return "video" if path.suffix.lower() in VIDEO_SUFFIXES else "image"


def _open_images(files: dict[str, tuple[Path | None, Path | None]]) -> Source:
    def read_frame(name: str) -> NamedFrame:
        rgb, thermal = files[name]
        if rgb:
            return name, *read_cameras(rgb, thermal or rgb)
        return name, None, read_thermal(thermal) if thermal else None

    directories = {path.parent for pair in files.values() for path in pair if path}
    return Source(lambda: prefetch_map(read_frame, files, threads=1), len(files), directories)


def _open_videos(rgb: Path | None, thermal: Path | None, thermal_offset: float) -> Source:
    rgbs = VideoReader(rgb) if rgb else None
    thermals = VideoReader(thermal, keep_depth=True) if thermal else None
    reference = rgbs or thermals
    assert reference is not None

    def read_frames() -> Iterator[NamedFrame]:
        pairs: Iterator[tuple[np.ndarray | None, np.ndarray | None]]
        if rgbs and thermals:
            pairs = pair_videos(rgbs, thermals, thermal_offset)
        else:
            pairs = ((image, None) if rgbs else (None, image) for image in reference)
        return ((f"{index:06}", pair[0], pair[1]) for index, pair in enumerate(pairs))

    return Source(
        read_frames, reference.frame_count, {p for p in (rgb, thermal) if p}, reference.frame_rate
    )


def write_predictions(
    source: Source, settings: Settings, outputs: str, output_directory: Path, jpeg: bool = False
) -> int:
    """Segment each frame of `source`, write one PNG file per output, and return the frame count.

    Args:
        source: The input frames. The overlay of a video is written as a video.
        settings: The model and camera parameters.
        outputs: Comma-separated output names.
        output_directory: Receives one subdirectory per output.
        jpeg: Write the colour visualizations as JPEG.

    Raises:
        UserError: If an output name is unknown, a frame is invalid, or `output_directory` is a data
            set or has files that must not be replaced.
    """
    topics = parse_output_names(outputs)
    # Predicted labels in a data set's split would be mistaken for ground truth.
    if any((output_directory / name).is_dir() for name in ("rgb", "thermal", "images")):
        raise UserError(f"{output_directory} looks like a data set; choose another --out")
    names = [
        _VIDEO_FILENAME if name == "overlay" and source.video_rate else name for name in topics
    ]
    with replace_outputs(output_directory, "predict", names, source.paths) as staging:
        segmenter = Segmenter.load(**settings.get_segmenter_arguments(), throughput=True)
        return _write_results(segmenter, source, topics, staging, jpeg)


def _write_results(
    segmenter: Segmenter, source: Source, topics: dict[str, str], directory: Path, jpeg: bool
) -> int:
    def process_frame(frame: NamedFrame) -> np.ndarray | None:
        name, rgb, thermal = frame
        with prefix_errors(name):
            result = segmenter(rgb, thermal)
        classes = segmenter.spec.classes
        images = {output: OUTPUTS[topic](result, classes) for output, topic in topics.items()}
        video_frame = images.pop("overlay", None) if source.video_rate else None
        for output, image in images.items():
            if image is not None:
                suffix = "jpg" if jpeg and image.ndim == 3 else "png"
                write_image(directory / output / f"{name}.{suffix}", image)
        return video_frame

    count = 0
    with (
        closing(VideoWriter(directory / _VIDEO_FILENAME, source.video_rate or 0)) as video,
        closing(parallel_map(process_frame, source.frames())) as video_frames,
    ):
        for overlay in track_progress(video_frames, "Predicting", source.length):
            count += 1
            if overlay is not None:
                video.write(overlay)
    return count
