"""`cv2.resize` for NumPy arrays and torch tensors alike, at any subset of its output pixels.

For 8 bits it reproduces OpenCV's fixed-point arithmetic. A float resize differs by one level in a
tenth of the pixels, which changes a network's confidence by up to 20 levels at class borders.
"""

from typing import Any, NamedTuple

import numpy as np

_FIXED_POINT_ONE = 2048


class AxisTaps(NamedTuple):
    """The two input pixels of each output pixel along one axis, interleaved."""

    indices: np.ndarray
    weights: np.ndarray  # float32, or int32 in fixed point


def compute_axis_taps(
    input_length: int, output_length: int, outputs: np.ndarray, is_8_bit: bool
) -> AxisTaps:
    """Return the taps of the output indices `outputs`, for a bilinear resize along one axis."""
    positions = ((outputs + 0.5) * (input_length / output_length) - 0.5).astype(np.float32)
    before = np.floor(positions)
    indices = (before.astype(np.intp)[:, None] + (0, 1)).clip(0, input_length - 1)
    weights = np.stack([1 - (positions - before), positions - before], axis=1)
    if is_8_bit:
        weights = np.rint(weights * _FIXED_POINT_ONE).astype(np.int32)
    return AxisTaps(indices.ravel(), weights.ravel())


def blend_taps(taps: Any, row_weights: Any, column_weights: Any, is_8_bit: bool) -> Any:
    """Reduce `taps`, which are gathered along the last two axes, to int32 or float32 pixels."""
    weighted = taps * column_weights
    rows = weighted[..., ::2] + weighted[..., 1::2]
    if not is_8_bit:
        weighted = rows * row_weights[:, None]
        return weighted[..., ::2, :] + weighted[..., 1::2, :]
    weighted = ((rows >> 4) * row_weights[:, None]) >> 16
    return (weighted[..., ::2, :] + weighted[..., 1::2, :] + 2) >> 2
