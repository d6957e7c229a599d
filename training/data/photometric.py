"""Photometric augmentation: simulates cameras and weather that the training data lacks.

Each effect takes NxCxHxW images from 0 to 1, draws its parameters for each image, and returns new
images.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_training.data.batch_random import BatchRandom, apply_randomly

_TONE_SEGMENTS = 5


def jitter_rgb(rgb: Tensor, strength: float) -> Tensor:
    """Randomize the gamma, gain and white balance, by factors of up to `exp(strength)`."""
    random = BatchRandom(rgb)
    gamma, gain = (random.draw_uniform(-strength, strength).exp() for _ in range(2))
    tint = (random.draw_uniform(-strength, strength, (3, 1, 1)) / 4).exp()
    return rgb.clamp(min=1e-6).log_().mul_(gamma).exp_().mul_(gain * tint).clamp_(max=1)


def jitter_thermal(thermal: Tensor, strength: float) -> Tensor:
    """Randomize the contrast and level, by factors of up to `exp(strength)`."""
    random = BatchRandom(thermal)
    contrast, level = (random.draw_uniform(-strength, strength).exp() for _ in range(2))
    mean = thermal.sum((2, 3), True) / (thermal > 0).sum((2, 3), True).clamp(min=1)
    return (thermal * contrast + mean * (level - contrast)).clamp(0, 1)


def augment_rgb(rgb: Tensor) -> Tensor:
    """Apply a random subset of colour, tone, haze, sharpness and noise effects to `rgb`."""
    rgb = apply_randomly(0.7, _shift_color, rgb)
    rgb = apply_randomly(0.5, _shift_tone, rgb)
    rgb = apply_randomly(0.3, _add_haze, rgb)
    rgb = apply_randomly(0.35, _adjust_sharpness, rgb)
    return apply_randomly(0.25, _add_noise, rgb).clamp(0, 1)


def augment_thermal(thermal: Tensor) -> Tensor:
    """Apply a random subset of tone, sharpness and noise effects to `thermal`."""
    thermal = apply_randomly(0.7, _shift_tone, thermal)
    thermal = apply_randomly(0.35, _enhance_detail, thermal)
    thermal = apply_randomly(0.55, _adjust_sharpness, thermal)
    thermal = apply_randomly(0.3, _reduce_contrast, thermal)
    thermal = apply_randomly(0.2, _add_stripes, thermal)
    return apply_randomly(0.25, _add_noise, thermal).clamp(0, 1)


def apply_box_blur(images: Tensor, kernel_size: int) -> Tensor:
    """Return the mean of each window of the odd `kernel_size`."""
    radius = kernel_size // 2
    images = F.avg_pool2d(images, (kernel_size, 1), 1, (radius, 0), count_include_pad=False)
    return F.avg_pool2d(images, (1, kernel_size), 1, (0, radius), count_include_pad=False)


def _shift_color(rgb: Tensor) -> Tensor:
    """Randomize the saturation (from grey to oversaturated), the hue and the white balance."""
    random = BatchRandom(rgb)
    grey, hue = rgb.mean(1, keepdim=True), random.draw_normal(0.3)
    chroma = (rgb - grey) * hue.cos() + (rgb.roll(1, 1) - rgb.roll(-1, 1)) * (hue.sin() / 3**0.5)
    recolored = grey + chroma * random.draw_uniform(-0.2, 1.7).clamp(min=0)
    return (recolored * random.draw_normal(0.08, (3, 1, 1)).exp()).clamp(0, 1)


def _shift_tone(images: Tensor) -> Tensor:
    """Apply a random, increasing, piecewise-linear tone curve."""
    random = BatchRandom(images)
    low, high = (0.22 * random.draw_uniform() ** 2 for _ in range(2))
    rises = random.draw_normal(0.5, (_TONE_SEGMENTS, 1, 1)).softmax(1) * (1 - low - high)
    result, position = low, _TONE_SEGMENTS * images
    for index in range(_TONE_SEGMENTS):
        result = result.addcmul(rises[:, index : index + 1], (position - index).clamp(0, 1))
    return result


def _reduce_contrast(thermal: Tensor) -> Tensor:
    """Reduce the contrast, as in raw counts where a cold sky and a hot bonnet widen the range."""
    random = BatchRandom(thermal)
    return thermal.lerp(random.draw_uniform(0.2, 0.8), random.draw_uniform(0.2, 0.7))


def _add_haze(rgb: Tensor) -> Tensor:
    """Simulate fog, a wet windscreen or overexposure by blending with a uniform airlight."""
    random = BatchRandom(rgb)
    density = random.draw_uniform(0.15, 0.7) + 0.15 * random.draw_smooth_noise(3)
    return rgb.lerp(random.draw_uniform(0.35, 1) + random.draw_normal(0.03, (3, 1, 1)), density)


def _adjust_sharpness(images: Tensor) -> Tensor:
    """Blur or sharpen, with one of two kernel sizes."""
    random = BatchRandom(images)
    blurred = apply_randomly(0.5, lambda each: apply_box_blur(each, 5), apply_box_blur(images, 3))
    blur, sharpening = random.draw_uniform(0.5, 1), -random.draw_uniform(0.5, 2)
    return images.lerp(blurred, torch.where(random.draw_bernoulli(0.55), blur, sharpening))


def _enhance_detail(thermal: Tensor) -> Tensor:
    """Simulate detail enhancement, which flattens large areas and adds halos to warm objects."""
    random = BatchRandom(thermal)
    coarse = apply_box_blur(F.avg_pool2d(thermal, 16, ceil_mode=True), 3)
    surround = F.interpolate(coarse, thermal.shape[2:], mode="bilinear")
    detail = thermal - 0.5 - random.draw_uniform(0.4, 0.9) * (surround - 0.5)
    return (0.5 + random.draw_uniform(1, 2) * detail).clamp(0, 1)


def _add_noise(images: Tensor) -> Tensor:
    return images.addcmul(BatchRandom(images).draw_uniform(0.005, 0.04), torch.randn_like(images))


def _add_stripes(thermal: Tensor) -> Tensor:
    """Add a microbolometer's fixed-pattern noise: an offset for each column and each row."""
    random, (height, width) = BatchRandom(thermal), thermal.shape[2:]
    columns, rows = (
        random.draw_normal(0.015, (1, 1, width)),
        random.draw_normal(0.005, (1, height, 1)),
    )
    return thermal + columns + rows


def overexpose_rgb(rgb: Tensor) -> Tensor:
    """Simulate glare."""
    random = BatchRandom(rgb)
    return (rgb * random.draw_uniform(3, 10)).add_(random.draw_uniform(0.25, 1)).clamp_(max=1)


def darken_rgb(rgb: Tensor) -> Tensor:
    """Simulate low light, with sensor noise."""
    gain = BatchRandom(rgb).draw_uniform(0.05, 0.3)
    return (rgb * gain + 0.008 * torch.randn_like(rgb[:, :1])).clamp(0, 1)


def occlude_objects(rgb: Tensor, objects: Tensor) -> Tensor:
    """Return `rgb` with the Nx1xHxW mask `objects` occluded, as by smoke or camouflage.

    The occluder is a horizontally shifted copy of the image. The mirrored region is replaced too,
    so that the seam does not reveal the objects.
    """
    alpha = (3 * apply_box_blur((objects | objects.flip(3)).float(), 9)).clamp(max=1)
    occluder = rgb.roll(math.ceil(rgb.shape[3] / 5), 3)
    return rgb.lerp(occluder, alpha * BatchRandom(rgb).draw_uniform(0.7, 1))
