"""Reading and writing of video files, with frames in RGB order.

OpenCV reports neither a truncated file nor a full disk, so both are detected by counting frames.
"""

import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.errors import UserError

_LOGGER = logging.getLogger(__name__)
# These formats store no frame count, and FFmpeg estimates their duration from the bit rate.
_STREAM_SUFFIXES = {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".h264", ".h265", ".mjpeg", ".mjpg"}
VIDEO_SUFFIXES = {
    ".mp4",
    ".avi",
    ".mov",
    ".mkv",
    ".webm",
    ".m4v",
    ".wmv",
    ".flv",
    *_STREAM_SUFFIXES,
}
# These store a duration but no frame count, and the audio may end slightly after the video.
_DURATION_TOLERANCE = dict.fromkeys((".mkv", ".webm", ".wmv", ".flv"), 0.25)
_GREY_16 = b"Y1\x00\x10"


class VideoReader:
    """An iterable over the frames of a video file.

    Attributes:
        frame_rate: The mean frame rate in Hz.
        frame_count: The declared number of frames, or else the number of packets.
    """

    def __init__(self, path: Path, keep_depth: bool = False) -> None:
        """Open the video at `path`.

        Args:
            path: The video file.
            keep_depth: Whether to read 16-bit grey frames as uint16. Thermal counts need this,
                because conversion to 8 bits loses them.

        Raises:
            UserError: The file cannot be opened, or `keep_depth` is set and the pixel format has
                more than 8 bits but is not gray16le.
        """
        self.path = path
        self._capture = _open_capture(path)
        if not self._capture.isOpened():
            raise UserError(f"{path}: the video is damaged or in an unknown format")
        if keep_depth and (bits := _get_high_bit_depth(self._capture)):
            if _get_pixel_format(self._capture) != _GREY_16:
                raise UserError(
                    f"{path} has {bits} bits in a pixel format that would be truncated to 8; "
                    "convert it with `ffmpeg -i FILE -c:v ffv1 -pix_fmt gray16le NEW_FILE.mkv`"
                )
            self._capture = _open_capture(path, cv2.CAP_PROP_CONVERT_RGB, 0)
        self.frame_rate = self._capture.get(cv2.CAP_PROP_FPS) or 30.0
        self.frame_count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        # A recorder that writes to a pipe, or is killed, leaves the duration unset.
        if self.frame_count <= 0 or path.suffix.lower() in _STREAM_SUFFIXES:
            self.frame_count = _count_packets(path)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each frame; raise `UserError` at the end if the video is empty or truncated."""
        return (frame for _, frame in self.read_timed_frames())

    def read_timed_frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each frame after its time in seconds from the start of the video."""
        count, seconds = 0, -1 / self.frame_rate
        success, frame = self._capture.read()
        while success:
            timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # An elementary stream has no timestamps.
            seconds = timestamp if timestamp > seconds else seconds + 1 / self.frame_rate
            count += 1
            yield seconds, frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            success, frame = self._capture.read()
        self._capture.release()
        if not count:
            raise UserError(f"{self.path}: the video has no frame that can be read")
        if self._is_truncated(count, seconds):
            raise UserError(
                f"{self.path} is cut short: {count} of its {self.frame_count} frames can be read; "
                "`ffmpeg -i FILE -c copy NEW_FILE` makes a complete video of those"
            )

    def _is_truncated(self, count: int, last_seconds: float) -> bool:
        """Return whether the file is truncated.

        The frame count alone is insufficient: a complete video also yields fewer frames than it
        declares if its frame rate varies or it was trimmed.
        """
        tolerance = 1.5 / self.frame_rate + _DURATION_TOLERANCE.get(self.path.suffix.lower(), 0)
        ends_early = last_seconds + tolerance < self.frame_count / self.frame_rate
        return (
            count < self.frame_count and ends_early and _count_packets(self.path) < self.frame_count
        )


def pair_videos(
    rgb: VideoReader, thermal: VideoReader, thermal_offset: float = 0
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield each RGB frame with the thermal frame that is nearest in time.

    The thermal frame is None if none is within one thermal period; a warning counts those frames.
    `thermal_offset` is added to the thermal times, in seconds. If it is 0, two videos with equal
    frame counts are paired by index, since a recorder may declare an arbitrary frame rate.

    Raises:
        UserError: A video is truncated, or the two do not overlap in time.
    """
    rgb_frames, thermal_frames = rgb.read_timed_frames(), thermal.read_timed_frames()
    tolerance = 1 / thermal.frame_rate
    if rgb.frame_count == thermal.frame_count and not thermal_offset:
        rgb_frames, thermal_frames, tolerance = enumerate(rgb), enumerate(thermal), 0
    current, following = next(thermal_frames), next(thermal_frames, None)
    frame_count = unpaired_count = 0
    for seconds, image in rgb_frames:
        target = seconds - thermal_offset
        while following and abs(following[0] - target) < abs(current[0] - target):
            current, following = following, next(thermal_frames, None)
        is_paired = abs(current[0] - target) <= 0.99 * tolerance
        frame_count, unpaired_count = frame_count + 1, unpaired_count + (not is_paired)
        yield image, current[1] if is_paired else None
    if unpaired_count == frame_count:
        raise UserError(f"{rgb.path} and {thermal.path} do not overlap in time")
    if unpaired_count:
        _LOGGER.warning(
            f"{unpaired_count} of the {frame_count} frames of {rgb.path} have no frame of "
            f"{thermal.path} at the same time, and use RGB alone"
        )


class VideoWriter:
    """A writer of an MPEG-4 file at `rate` frames per second, sized by the first frame."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path = path
        self._rate = rate
        self._writer: cv2.VideoWriter | None = None
        self._frame_count = 0

    def write(self, frame: np.ndarray) -> None:
        """Append an RGB `frame`, resized if necessary; raise `OSError` if the file cannot open."""
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            codec, self._size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
            self._writer = cv2.VideoWriter(str(self._path.resolve()), codec, self._rate, self._size)
            if not self._writer.isOpened():
                raise self._create_error(f"cannot write {self._path.name} as an MPEG-4 video")
        # OpenCV would silently drop a frame of another size.
        self._writer.write(cv2.cvtColor(cv2.resize(frame, self._size), cv2.COLOR_RGB2BGR))
        self._frame_count += 1

    def close(self) -> None:
        """Finalize the file; raise `OSError` if it holds fewer frames than were written."""
        if self._writer is not None and self._frame_count:
            self._writer.release()
            self._writer = None
            if _count_packets(self._path) < self._frame_count:
                raise self._create_error("the video was written incompletely; is the disk full?")

    def _create_error(self, cause: str) -> OSError:
        return OSError(errno.EIO, cause, str(self._path))


def _open_capture(path: Path, *options: int) -> cv2.VideoCapture:
    # FFmpeg cannot misinterpret an absolute path as a URL.
    return cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG, options)


def _get_pixel_format(capture: cv2.VideoCapture) -> bytes:
    return (int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)) % 2**32).to_bytes(4, "little")


def _get_high_bit_depth(capture: cv2.VideoCapture) -> int:
    """Return the bit depth if it exceeds 8, and otherwise 0.

    FFmpeg's tags for such formats end with the depth, or begin with it if they are big-endian.
    """
    tag = _get_pixel_format(capture)
    for name in (tag, tag[::-1]):
        if name[:2] in (b"Y1", b"Y3", b"Y4", b"G3", b"G4") and 8 < name[3] <= 16:
            return name[3]
    return 0


def _count_packets(path: Path) -> int:
    capture, count = _open_capture(path), 0
    capture.set(cv2.CAP_PROP_FORMAT, -1)  # packets as they are stored, without decoding
    while capture.grab():
        count += 1
    capture.release()
    return count
