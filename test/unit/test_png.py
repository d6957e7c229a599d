"""PNG encoding and decoding, checked against Pillow and OpenCV."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import decode_file, encode_png

shapes = st.tuples(st.integers(1, 9), st.integers(1, 9)).flatmap(
    lambda size: st.sampled_from([size, (*size, 3), (*size, 4)])
)


@given(arrays(st.sampled_from([np.uint8, np.uint16]), shapes))
def test_encoded_png_is_valid_and_round_trips(image):
    data = encode_png(image[:, ::-1])
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(decode_file(data), image[:, ::-1], strict=True)


def create_random_png(color_type, bits, extra=(), rows=5):
    """Return a PNG of 8x5 random pixels, including the types that Pillow cannot write."""
    random, channels = np.random.default_rng(0), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color_type]
    lines = b"".join(bytes([n]) + random.bytes(channels * bits) for n in range(rows))
    chunks = [(b"IHDR", struct.pack(">IIBBxxx", 8, 5, bits, color_type))]
    chunks += [(b"gAMA", struct.pack(">I", 100_000))]
    chunks += [(b"PLTE", random.bytes(3 * 2**bits))] if color_type == 3 else []
    chunks += [*extra, (b"IDAT", zlib.compress(lines)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )


@pytest.mark.parametrize(
    ("color_type", "depths", "key"),
    [
        (0, (1, 2, 4, 8, 16), 2),
        (2, (8, 16), 6),
        (3, (1, 2, 4, 8), 1),
        (4, (8, 16), 0),
        (6, (8, 16), 0),
    ],
)
def test_every_png_type_decodes_as_in_opencv(color_type, depths, key):
    for bits in depths:
        for extra in ([], [(b"tRNS", bytes(key))] if key else []):
            data = create_random_png(color_type, bits, extra)
            expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if expected.ndim == 3:
                expected[:, :, :3] = expected[:, :, 2::-1].copy()
            np.testing.assert_array_equal(decode_file(data), expected, strict=True)


def test_png_with_too_few_rows_is_rejected():
    with pytest.raises(UserError, match="damaged"):
        decode_file(create_random_png(2, 8, rows=3))
