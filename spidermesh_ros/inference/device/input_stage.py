"""The device's equivalent of `inference/preprocess.py`: raw images to the network's inputs."""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.inference.device.plan import FramePlan, InputLayout
from spidermesh_ros.inference.device.resize_taps import blend_taps, compute_axis_taps
from spidermesh_ros.inference.device.sampling import create_sampling_grid, sample_maps
from spidermesh_ros.inference.letterbox import Letterbox, Size
from spidermesh_ros.sensors.tone_table import MAX_TABLE_SIZE

_ALIGNMENT = 256  # bytes
# 0.5, plus half the resolution of a fixed-point remap, so that float errors do not decide a tie.
_ROUNDING_OFFSET = 0.5 + 2**-11


class InputBuffers:
    """A plan's arrays in one pinned buffer and its copy on `device`, so that one copy suffices.

    Attributes:
        tensors: Views of the device's buffer, named like the arguments of `InputStage`.
    """

    def __init__(self, layout: InputLayout, device: torch.device) -> None:
        fields: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        if layout.rgb_shape:
            fields["rgb"] = layout.rgb_shape, np.dtype(np.uint8)
        if layout.thermal_shape:
            fields["thermal"] = layout.thermal_shape, np.dtype(layout.thermal_dtype)
            fields["greys"] = (MAX_TABLE_SIZE,), np.dtype(np.uint8)
            fields["scaling"] = (5,), np.dtype(np.float32)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in fields.values()]
        *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._pinned = torch.zeros(total, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._on_device = torch.zeros(total, dtype=torch.uint8, device=device)
        self._arrays: dict[str, np.ndarray] = {}
        self.tensors: dict[str, Tensor] = {}
        for (name, (shape, dtype)), start, size in zip(fields.items(), starts, sizes, strict=True):
            region = slice(start, start + size)
            self._arrays[name] = self._pinned.numpy()[region].view(dtype).reshape(shape)
            # torch has few operators for uint16.
            torch_dtype = getattr(torch, dtype.name.replace("uint16", "int16"))
            self.tensors[name] = self._on_device[region].view(torch_dtype).view(shape)

    def upload_plan(self, plan: FramePlan) -> None:
        """Start the copy of `plan` to the device. The previous copy must have finished."""
        if plan.rgb is not None:
            self._arrays["rgb"][:] = plan.rgb
        if plan.thermal is not None:
            greys, origin, gain, offset = plan.table
            self._arrays["thermal"][:] = plan.thermal
            self._arrays["greys"][: len(greys)] = greys
            self._arrays["scaling"][:] = origin, gain, offset, len(greys) - 1, plan.border_threshold
        self._on_device.copy_(self._pinned, non_blocking=True)


class _ByteResize(nn.Module):
    """`cv2.resize` of 1xCxHxW uint8 images from `input_size` to `size`."""

    rows: Tensor
    columns: Tensor
    row_weights: Tensor
    column_weights: Tensor

    def __init__(self, input_size: Size, size: Size) -> None:
        super().__init__()
        self._is_halving = input_size == (2 * size[0], 2 * size[1])
        for axis, name in enumerate(("row", "column")):
            taps = compute_axis_taps(input_size[axis], size[axis], np.arange(size[axis]), True)
            self.register_buffer(f"{name}s", torch.tensor(taps.indices))
            self.register_buffer(f"{name}_weights", torch.tensor(taps.weights))

    def forward(self, image: Tensor) -> Tensor:
        if self._is_halving:  # the same result, with less memory traffic
            rows = image[:, :, ::2].short() + image[:, :, 1::2]
            return ((rows[..., ::2] + rows[..., 1::2] + 2) >> 2).byte()
        taps = image[:, :, self.rows[:, None], self.columns]
        return blend_taps(taps, self.row_weights, self.column_weights, True).byte()


def _create_byte_resize(letterbox: Letterbox) -> nn.Sequential:
    steps = letterbox.compute_resize_steps(letterbox.source)
    return nn.Sequential(*map(_ByteResize, [letterbox.source, *steps], steps))


class InputStage(nn.Module):
    """Registers, resizes, scales and letterboxes the images of one `layout`."""

    grid: Tensor | None
    valid: Tensor | None
    inner: Tensor | None
    black: Tensor

    def __init__(self, layout: InputLayout) -> None:
        super().__init__()
        letterbox, warp = layout.letterbox, layout.warp
        self.resize_bytes = _create_byte_resize(letterbox)
        self._steps = letterbox.compute_resize_steps(letterbox.source)
        self._thermal_dtype = layout.thermal_dtype
        self._rounds_each_step = warp is not None and warp.rounds_each_step
        (rows, columns), (height, width) = letterbox.window, letterbox.canvas
        self._padding = columns.start, width - columns.stop, rows.start, height - rows.stop
        grid = valid = inner = None
        if warp and layout.thermal_shape:
            grid = create_sampling_grid(warp.pixels, layout.thermal_shape)
            if warp.valid is not None:
                valid, inner = torch.tensor(warp.valid), torch.tensor(warp.inner)
        self.register_buffer("grid", grid)
        self.register_buffer("valid", valid)
        self.register_buffer("inner", inner)
        self.register_buffer("black", torch.zeros(1, height, width, dtype=torch.uint8))

    def forward(
        self,
        rgb: Tensor | None = None,
        thermal: Tensor | None = None,
        greys: Tensor | None = None,
        scaling: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the uint8 1xHxWx3 and 1xHxW network inputs. A missing camera's is black.

        Args:
            rgb: HxWx3 uint8.
            thermal: HxW in the camera's units; uint16 is passed as int16.
            greys: The entries of a `ToneTable`.
            scaling: That table's origin, gain, offset and last index, and the border threshold.
        """
        if rgb is None:
            rgb = self.black[:, :, :, None].expand(-1, -1, -1, 3)
        else:
            rgb = self._pad_image(self.resize_bytes(rgb[None].permute(0, 3, 1, 2)))
            rgb = rgb.permute(0, 2, 3, 1)
        if thermal is None or greys is None or scaling is None:
            return rgb, self.black
        origin, gain, offset, last_index, border_threshold = scaling.unbind()
        values = self._resample_thermal(thermal[None, None])[0]
        index = ((values - origin) * gain + offset).nan_to_num()
        scaled = greys.take(index.clamp(min=0).minimum(last_index).long())
        if self.valid is not None and self.inner is not None:
            scaled = scaled * (self.inner | self.valid & (values >= border_threshold))
        return rgb, self._pad_image(scaled)

    def _resample_thermal(self, thermal: Tensor) -> Tensor:
        values = (thermal.int() & 0xFFFF if self._thermal_dtype == "uint16" else thermal).float()
        if self.grid is None:
            return values
        values = sample_maps(values, self.grid, padding="zeros")
        if self._thermal_dtype == "uint8":
            return self.resize_bytes((values + _ROUNDING_OFFSET).byte())
        is_integer = self._thermal_dtype != "float32"
        values = values.round() if is_integer else values
        for size in self._steps:
            values = F.interpolate(values, size, mode="bilinear")
            if self._rounds_each_step or (is_integer and size == self._steps[-1]):
                values = values.round()
        return values

    def _pad_image(self, image: Tensor) -> Tensor:
        return F.pad(image, self._padding) if any(self._padding) else image
