"""Letterboxing: resizing an image to a model's input size while preserving its aspect ratio."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

Size = tuple[int, int]  # height, width

# The list is short because each input size needs its own compiled network.
_ASPECT_RATIOS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9, 2.4, 3.3)
_STRIDE = 32
_MIN_CONTENT_GAIN = 1.15  # the ratio of content pixels above which another size is used


def choose_input_size(model_size: Size, camera_size: Size) -> Size:
    """Return the input size of about `model_size`'s area that needs the least padding for a camera.

    Sizes are (height, width). `model_size` is kept unless another size holds over 15% more pixels
    of the image.
    """
    cell_count, sizes = math.prod(model_size) / _STRIDE**2, []
    for aspect in _ASPECT_RATIOS:
        ratio = max(aspect, 1 / aspect)
        short = max(1, round(math.sqrt(cell_count / ratio)))
        long = min(round(short * ratio), int(1.02 * cell_count / short), 4096 // _STRIDE)
        sides = short * _STRIDE, long * _STRIDE
        if short <= long:
            sizes.append(sides if aspect >= 1 else sides[::-1])

    def count_content_pixels(size: Size) -> int:
        return math.prod(Letterbox(camera_size, size).content)

    best = max(sizes, key=count_content_pixels, default=model_size)
    is_better = count_content_pixels(best) > _MIN_CONTENT_GAIN * count_content_pixels(model_size)
    return best if is_better else model_size


@dataclass(frozen=True)
class Letterbox:
    """Centres an image of size `source` on a black `canvas`. Sizes are (height, width)."""

    source: tuple[int, int]
    canvas: tuple[int, int]

    @property
    def content(self) -> tuple[int, int]:
        """The size of the resized image, without padding."""
        height, width = self.source
        scale = min(self.canvas[0] / height, self.canvas[1] / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    @property
    def without_upsampling(self) -> "Letterbox":
        """This letterbox with a `source` no larger than `content`, for maps without more detail."""
        return Letterbox(min(self.source, self.content), self.canvas)

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the canvas that the image occupies."""
        height, width = self.content
        top, left = (self.canvas[0] - height) // 2, (self.canvas[1] - width) // 2
        return slice(top, top + height), slice(left, left + width)

    def compute_resize_steps(self, size: Size) -> list[Size]:
        """Return the output size of each bilinear resize from `size` to the `content` size."""
        (height, width), steps = self.content, []
        # Halving averages 2x2 blocks, which avoids aliasing and is much faster than INTER_AREA.
        while size[0] >= 2 * height and size[1] >= 2 * width:
            steps.append(size := (size[0] // 2, size[1] // 2))
        return steps if size == (height, width) else [*steps, (height, width)]

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """Resize `image` to the `content` size, without padding."""
        for height, width in self.compute_resize_steps((image.shape[0], image.shape[1])):
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        return image

    def fit_image(self, image: np.ndarray | None, channels: tuple[int, ...] = ()) -> np.ndarray:
        """Return `image` resized and padded, as uint8 of shape `canvas + channels`.

        If `image` is None the result is black, as for a missing camera in training.
        """
        canvas = np.zeros(self.canvas + channels, np.uint8)
        if image is not None:
            canvas[self.window] = self.resize_image(image)
        return canvas
