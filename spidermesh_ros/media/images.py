"""Reading and writing of PNG, JPEG, TIFF and other image files. Colour arrays are in RGB order.

PNG uses fast deflate libraries: reading takes half of OpenCV's time, and writing a quarter.
"""

import io
import os
import struct
from contextlib import suppress
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from isal import isal_zlib
from PIL import Image, ImageOps

from spidermesh_ros.errors import UserError, describe_error, prefix_errors
from spidermesh_ros.media.pairing import match_cameras, separate_cameras
from spidermesh_ros.media.pixels import (
    MAX_PIXELS,
    check_size,
    convert_to_rgb,
    convert_to_thermal,
    split_four_channels,
)

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm"}
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM")
_COLOR_TYPES = {(): 0, (3,): 2, (4,): 6}
_FILTER_UP = 2  # the PNG filter that subtracts the byte in the row above


def decode_png(data: bytes, has_colour_key: bool) -> np.ndarray:
    """Decode PNG `data` to a grey, RGB or RGBA array.

    `has_colour_key` states that the file marks one value as transparent. A grey image with such a
    key stays grey, whereas one with an alpha channel becomes RGBA.
    """
    image = imagecodecs.png_decode(data)
    if image.shape[2:] == (2,):
        return image.take(0 if has_colour_key else [0, 0, 0, 1], axis=2)
    return image


def encode_png(image: np.ndarray) -> bytes:
    """Encode a grey, RGB or RGBA `image` of uint8 or uint16 as PNG."""
    height, width = image.shape[:2]
    big_endian = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    rows = big_endian.reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    pixel_format = 8 * image.itemsize, _COLOR_TYPES[image.shape[2:]]
    chunks = {
        b"IHDR": struct.pack(">IIBBxxx", width, height, *pixel_format),
        b"IDAT": isal_zlib.compress(filtered.data, 1),
        b"IEND": b"",
    }
    parts = [b"\x89PNG\r\n\x1a\n"]
    for name, data in chunks.items():
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
        parts += [struct.pack(">I", len(data)), name, data, struct.pack(">I", checksum)]
    return b"".join(parts)


def decode_file(data: bytes, palette_indices: bool = False) -> np.ndarray:
    """Decode an image file with its stored bit depth and channels, detecting the format.

    Args:
        data: The file's contents.
        palette_indices: Whether a palette or 1-bit image yields its indices instead of colours.

    Raises:
        UserError: The format is unknown, the data is damaged, or the image exceeds `MAX_PIXELS`.
    """
    try:
        # Pillow reads the size without decoding; the other decoders preserve 16-bit channels.
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            check_size(image.height, image.width)
            if palette_indices and image.mode in ("P", "1"):
                return np.array(image).astype(np.uint8)
            if image.format in ("JPEG", "MPO"):
                # Older OpenCV pads a truncated JPEG with grey. Viewers apply the EXIF rotation.
                ImageOps.exif_transpose(image, in_place=True)
                return np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))
            image.verify()
            if image.format == "PNG":
                return decode_png(data, "transparency" in image.info)
    except Image.DecompressionBombError:
        raise UserError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError("not an image in a known format") from None
    except UserError:
        raise
    except Exception as error:  # noqa: BLE001 - Pillow's parsers raise many exception types
        raise UserError(f"the image is damaged ({describe_error(error)})") from None
    pixels = None
    with suppress(cv2.error):
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UserError("the image is damaged or cut short")
    return _swap_red_and_blue(pixels)


def read_image(path: Path, palette_indices: bool = False) -> np.ndarray:
    """Read the file at `path` as `decode_file` does. A `UserError` is prefixed with the path."""
    with prefix_errors(path):
        return decode_file(path.read_bytes(), palette_indices)


def read_cameras(rgb_path: Path, thermal_path: Path | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a frame's HxWx3 uint8 RGB image, and its HxW thermal image or None.

    If both paths are equal, thermal is the file's fourth channel, provided it has one. An
    unreadable or unsuitable file raises `UserError`.
    """
    image = read_image(rgb_path)
    with prefix_errors(rgb_path):
        if thermal_path == rgb_path:
            return split_four_channels(image)
        rgb = convert_to_rgb(image)
    return rgb, read_thermal(thermal_path) if thermal_path else None


def read_thermal(path: Path) -> np.ndarray:
    """Read an HxW image at its stored depth; raise `UserError` if unreadable or in false colour."""
    image = read_image(path)
    with prefix_errors(path):
        return convert_to_thermal(image)


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """Encode a grey, RGB or RGBA `image` in the file format of `suffix`, such as ".png"."""
    if suffix == ".png" and image.dtype in (np.uint8, np.uint16):
        return encode_png(image)
    return cv2.imencode(suffix, _swap_red_and_blue(image))[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    """Write `image` in the format of the suffix of `path`, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))


def list_images_by_stem(directory: Path) -> dict[str, Path]:
    """Return the image paths in `directory` by stem, in name order; empty if it does not exist.

    Hidden files, such as the metadata files of macOS, are skipped. Two images with the same stem
    raise `UserError`.
    """
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            if path.stem in paths:
                raise UserError(f"{paths[path.stem]} and {path.name} have equal stems; remove one")
            paths[path.stem] = path
    return paths


def find_images(directory: Path) -> list[Path]:
    """Return the image paths in `directory` and all subdirectories, sorted, except hidden ones."""
    paths = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__"))]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


def pair_directories(
    rgb: Path | None, thermal: Path | None, thermal_offset: float = 0, keep_unpaired: bool = False
) -> dict[str, tuple[Path | None, Path | None]]:
    """Return the (RGB, thermal) paths by frame name, with None for a missing image.

    Both cameras may share one directory. `thermal_offset` is added to timestamps in thermal file
    names, in seconds. `keep_unpaired` keeps the RGB images that have no partner in time.

    Raises:
        UserError: A directory has no images, or an image has no partner.
    """
    listings = [list_images_by_stem(path) if path else {} for path in (rgb, thermal)]
    for directory, files in zip((rgb, thermal), listings, strict=True):
        if directory and not files:
            raise UserError(f"{directory} holds no images")
    cameras = separate_cameras(listings[0]) if rgb == thermal else (listings[0], listings[1])
    rgbs, thermals = match_cameras(*cameras, thermal_offset)
    unpaired = sorted(rgbs.keys() ^ thermals.keys()) if rgb and thermal else []
    if unpaired:
        more = f" (nor have {len(unpaired) - 1} more)" if len(unpaired) > 1 else ""
        path = (rgbs | thermals)[unpaired[0]]
        raise UserError(f"{path} has no partner of the same name, number or timestamp{more}")
    names = cameras[0] if keep_unpaired else rgbs
    return {name: (cameras[0].get(name), thermals.get(name)) for name in names or thermals}


def _swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2:
        return image
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
