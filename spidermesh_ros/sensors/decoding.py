"""Decoding of ROS image messages to arrays. Any object with a message's fields is accepted."""

import struct
import zlib
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import decode_file
from spidermesh_ros.media.pixels import check_size, convert_to_thermal, is_coloured
from spidermesh_ros.sensors.thermal_layout import extract_temperature_half, is_stacked_size

# Height, width, is_bigendian, step and the length of the encoding, which follows.
_ZSTD_HEADER = struct.Struct("<IIBII")
# The format enumerator, and the parameters A and B of depth = A / (value - B).
_DEPTH_HEADER = struct.Struct("<iff")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_IMAGE_BYTES = 2**29
_VIDEO_CODECS = ("h264", "h265", "hevc", "av1", "vp8", "vp9", "theora", "ffmpeg", "libx26")
_TRUNCATED_RANGE = 64  # the range that remains of 14-bit counts after truncation to 8 bits
REPUBLISH_HINT = "turn it into raw images with `ros2 run image_transport republish`"


class RawImage(Protocol):
    """The fields of `sensor_msgs/Image` that decoding reads."""

    height: int
    width: int
    encoding: str
    is_bigendian: int
    step: int
    data: bytes


class CompressedImage(Protocol):
    """The fields of `sensor_msgs/CompressedImage` that decoding reads."""

    format: str
    data: bytes


class _Encoding(NamedTuple):
    dtype: str
    channels: int = 1
    to_rgb: int | None = None  # an OpenCV colour conversion code
    even: tuple[bool, bool] = (False, False)  # which of height and width must be even
    planar: bool = False  # height / 2 rows of chroma follow the luma plane


def _create_bayer_encodings(pattern: str, conversion: int) -> dict[str, _Encoding]:
    return {f"bayer_{pattern}{8 * n}": _Encoding(f"u{n}", 1, conversion) for n in (1, 2)}


_UYVY = _Encoding("u1", 2, cv2.COLOR_YUV2RGB_UYVY, (False, True))
_YUYV = _Encoding("u1", 2, cv2.COLOR_YUV2RGB_YUYV, (False, True))
_ENCODINGS = {
    **{f"mono{8 * n}": _Encoding(f"u{n}") for n in (1, 2)},
    **{f"rgb{8 * n}": _Encoding(f"u{n}", 3) for n in (1, 2)},
    **{f"rgba{8 * n}": _Encoding(f"u{n}", 4, cv2.COLOR_RGBA2RGB) for n in (1, 2)},
    # Untyped encodings come from OpenCV programs, so their channel order is BGR.
    **{name: _Encoding("u1", 3, cv2.COLOR_BGR2RGB) for name in ("bgr8", "8uc3")},
    **{name: _Encoding("u2", 3, cv2.COLOR_BGR2RGB) for name in ("bgr16", "16uc3")},
    **{name: _Encoding("u1", 4, cv2.COLOR_BGRA2RGB) for name in ("bgra8", "8uc4")},
    **{name: _Encoding("u2", 4, cv2.COLOR_BGRA2RGB) for name in ("bgra16", "16uc4")},
    "8uc1": _Encoding("u1"),
    "16uc1": _Encoding("u2"),
    "16sc1": _Encoding("i2"),
    "32sc1": _Encoding("i4"),
    "32fc1": _Encoding("f4"),
    "64fc1": _Encoding("f8"),
    "yuv422": _UYVY,
    "uyvy": _UYVY,
    "yuv422_yuy2": _YUYV,
    "yuyv": _YUYV,
    "nv12": _Encoding("u1", 1, cv2.COLOR_YUV2RGB_NV12, (True, True), planar=True),
    "nv21": _Encoding("u1", 1, cv2.COLOR_YUV2RGB_NV21, (True, True), planar=True),
    # OpenCV names a pattern by its second row and column, ROS by its first.
    **_create_bayer_encodings("rggb", cv2.COLOR_BayerBG2RGB),
    **_create_bayer_encodings("bggr", cv2.COLOR_BayerRG2RGB),
    **_create_bayer_encodings("gbrg", cv2.COLOR_BayerGR2RGB),
    **_create_bayer_encodings("grbg", cv2.COLOR_BayerGB2RGB),
}


def decode_image(message: Any) -> np.ndarray:
    """Decode a raw, compressed or zstd message to HxW, or to HxWx3 in RGB order.

    The bit depth is preserved. A malformed or unsupported message raises `UserError`.
    """
    message = _unpack_zstd(message)
    return decode_raw(message) if hasattr(message, "step") else decode_compressed(message)


def decode_depth(message: Any) -> np.ndarray:
    """Decode a depth image as `decode_image` does, or from the compressedDepth transport.

    Raises:
        UserError: The message is malformed, or is compressed with RVL.
    """
    encoding, _, transport = getattr(message, "format", "").partition(";")
    if "compressedDepth" not in transport:
        return decode_image(message)
    if "rvl" in transport:
        raise UserError("RVL is not supported; set the compressedDepth transport's format to png")
    data = bytes(message.data)
    values = decode_file(data[_DEPTH_HEADER.size :])
    if not encoding.upper().startswith("32F"):
        return values
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), np.float32("nan"))


def decode_thermal(message: Any) -> np.ndarray:
    """Decode a thermal image message to an HxW array in the camera's own units.

    Raises:
        UserError: The message is malformed or unsupported, is in false colour, or holds 16-bit
            counts that JPEG has truncated.
    """
    message = _unpack_zstd(message)
    is_raw = hasattr(message, "step")
    if is_raw and (stacked := _decode_stacked(message)) is not None:
        return stacked
    image = decode_image(message)
    if image.ndim == 3 and is_stacked_size(*image.shape[:2]):
        image = image[: len(image) // 2] if _has_only_grey_top(image) else image
    image = convert_to_thermal(image)
    was_16_bit = not is_raw and "16" in message.format.partition(";")[0]
    if was_16_bit and image.dtype == np.uint8 and np.ptp(image) <= _TRUNCATED_RANGE:
        raise UserError(
            "JPEG has truncated the 16-bit counts to a few grey levels; set the compressed "
            "transport's format to png, or use the raw or zstd topic"
        )
    return image


def _decode_stacked(message: RawImage) -> np.ndarray | None:
    """Return a YUYV frame's bytes as uint16 if half of its rows are temperatures, else None."""
    encoding = _ENCODINGS.get(message.encoding.lower())
    if encoding not in (_YUYV, _UYVY) or not is_stacked_size(message.height, message.width):
        return None
    fields = {name: getattr(message, name) for name in ("height", "width", "step", "data")}
    frame = decode_raw(SimpleNamespace(**fields, encoding="mono16", is_bigendian=0))
    return None if extract_temperature_half(frame) is None else frame


def _has_only_grey_top(image: np.ndarray) -> bool:
    """Detect a stacked frame converted to RGB, in which the temperature half appears green."""
    top, bottom = np.split(image, 2)
    return is_coloured(bottom) and not is_coloured(top)


def decode_raw(message: RawImage) -> np.ndarray:
    """Decode an uncompressed message, preserving its bit depth.

    Returns:
        An HxW array, or HxWx3 in RGB order. It may be a view of the message's buffer.

    Raises:
        UserError: The encoding is unknown, or the size, step or data length is invalid.
    """
    name, height, width = message.encoding, message.height, message.width
    encoding = _ENCODINGS.get(name.lower())
    if encoding is None:
        raise UserError(f"unknown encoding {name[:40]!r}")
    check_size(height, width)
    if any(even and size % 2 for even, size in zip(encoding.even, (height, width), strict=True)):
        raise UserError(f"{name} cannot have the odd size {width}x{height}")

    dtype = np.dtype(encoding.dtype).newbyteorder(">" if message.is_bigendian else "<")
    pixel_bytes = dtype.itemsize * encoding.channels
    rows = height * 3 // 2 if encoding.planar else height
    if message.step < width * pixel_bytes:
        raise UserError(f"step {message.step} is too small for {width} pixels of {name}")
    if len(message.data) < rows * message.step:
        raise UserError(f"{len(message.data)} bytes are too few for {rows} rows of {message.step}")
    shape, strides = (rows, width, encoding.channels), (message.step, pixel_bytes, dtype.itemsize)
    view = np.ndarray(shape, dtype, message.data, strides=strides)
    image = np.require(view, encoding.dtype, ["C", "ALIGNED"])
    return _convert_colours(image[:, :, 0] if encoding.channels == 1 else image, encoding)


def decode_compressed(message: CompressedImage) -> np.ndarray:
    """Decode a compressed message to HxW, or to HxWx3 in RGB order, preserving its bit depth.

    `message.format` starts with the camera's encoding, not with the stored channel order.

    Raises:
        UserError: The data is damaged, or is a video stream or a compressedDepth image.
    """
    if "compressedDepth" in message.format:
        raise UserError("compressedDepth is not a camera image; use the raw or compressed topic")
    if any(codec in message.format.lower() for codec in _VIDEO_CODECS):
        raise UserError(f"{message.format[:40]!r} is a video stream; {REPUBLISH_HINT}")
    image = decode_file(bytes(message.data))
    original, _, stored = (part.strip() for part in message.format.lower().partition(";"))
    if image.ndim == 2 and original.startswith("bayer_") and original in _ENCODINGS:
        return image if "mono" in stored else _convert_colours(image, _ENCODINGS[original])
    # For TIFF only, image_transport passes the camera's channel order to OpenCV as if it were BGR.
    if image.ndim == 3 and original.startswith("rgb") and stored == "tiff compressed":
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    return image


def _unpack_zstd(message: Any) -> Any:
    """Return the raw image in a zstd transport message, and any other message unchanged."""
    if getattr(message, "format", "") != "zstd":
        return message
    data = bytes(message.data)
    try:
        height, width, is_bigendian, step, length = _ZSTD_HEADER.unpack_from(data)
        start = _ZSTD_HEADER.size + length
        encoding = data[_ZSTD_HEADER.size : start].decode()
        check_size(height, width)
        pixels = _decompress_bytes(data[start:], min(2 * height * step + 1, _MAX_IMAGE_BYTES))
    except (struct.error, UnicodeDecodeError, zlib.error):
        raise UserError("the zstd image is damaged or cut short") from None
    size = {"height": height, "width": width, "step": step}
    return SimpleNamespace(**size, encoding=encoding, is_bigendian=is_bigendian, data=pixels)


def _decompress_bytes(data: bytes, limit: int) -> bytes:
    """Decompress at most `limit` bytes of zstd, or of the gzip that Jazzy's transport writes."""
    if not data.startswith(_ZSTD_MAGIC):
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, limit)
    try:
        import zstandard
    except ImportError:
        raise UserError("this zstd image needs `pip install zstandard`") from None
    try:
        return zstandard.ZstdDecompressor().stream_reader(data).read(limit)
    except zstandard.ZstdError as error:
        raise zlib.error from error


def _convert_colours(image: np.ndarray, encoding: _Encoding) -> np.ndarray:
    return image if encoding.to_rgb is None else cv2.cvtColor(image, encoding.to_rgb)
