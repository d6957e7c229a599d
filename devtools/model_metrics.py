"""Robustness and demand map metrics, which the model cards quote and the tests bound."""

import cv2
import numpy as np

from spidermesh_training.evaluation.scoring import score_labeller


def halve_resolution(thermal):
    small = cv2.resize(thermal, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(small, thermal.shape[::-1])


def stretch_contrast(thermal):
    return cv2.convertScaleAbs(
        np.interp(thermal, np.percentile(thermal, (1, 99)), (0, 255)).astype(np.float32)
    )


def create_shift(right, down):
    matrix = np.float32([[1, 0, right], [0, 1, down]])
    return lambda thermal: cv2.warpAffine(thermal, matrix, thermal.shape[::-1])


THERMAL_TRANSFORMS = {
    "as recorded": lambda thermal: thermal,
    "16-bit counts": lambda thermal: thermal.astype(np.uint16) * 40 + 21_000,
    "black-hot": lambda thermal: 255 - thermal,
    "half resolution": halve_resolution,
    "8-bit, stretched": stretch_contrast,
    "8-bit, equalised": cv2.equalizeHist,
    "4 pixels right": create_shift(4, 0),
    "4 pixels left": create_shift(-4, 0),
    "4 pixels down": create_shift(0, 4),
    "4 pixels up": create_shift(0, -4),
}


def read_val_frames(dataset, stride=1):
    return {
        sample.name: dataset.read_frame(sample) for sample in dataset.get_samples("val")[::stride]
    }


def score_thermal_transform(segmenter, dataset, transform, stride=1):
    """Return the metrics of every `stride`-th val frame, with `transform` applied to thermal."""

    def segment_frame(rgb, thermal):
        return segmenter(rgb, transform(thermal))

    class_map = dataset.create_class_map(segmenter.classes)
    return score_labeller(segment_frame, class_map, dataset, dataset.get_samples("val")[::stride])


def compute_road_agreement(segmenter, frames):
    """Return the IoU, in percent, of road from thermal alone with road from both cameras."""
    road, intersection, union = segmenter.classes.index("road"), 0, 0
    for rgb, thermal, _ in frames.values():
        both, alone = (segmenter(image, thermal).labels == road for image in (rgb, None))
        intersection, union = intersection + (both & alone).sum(), union + (both | alone).sum()
    return 100 * intersection / union


def measure_demand(segmenter, frames):
    """Return statistics of the demand maps, from 0 to 1, as means over `frames`.

    The corrupted patch has a quarter of each side of the image, and a random position.
    """
    random, history = np.random.default_rng(0), {}
    for name, (rgb, thermal, _) in frames.items():
        height, width = np.array(thermal.shape) // 4
        top, left = random.integers(3 * height), random.integers(3 * width)
        patch, baseline = np.s_[top : top + height, left : left + width], segmenter(rgb, thermal)
        metrics = {"night" if name.endswith("N") else "day": baseline.demand_rgb.mean()}
        metrics |= {"rgb spread": baseline.demand_rgb.std()}
        metrics |= {"thermal spread": baseline.demand_thermal.std()}
        for corruption, gain in (("blanked", 0), ("overexposed", 6)):
            corrupted = rgb.copy()
            corrupted[patch] = cv2.convertScaleAbs(rgb[patch], alpha=gain, beta=20 * gain)
            demand = segmenter(corrupted, thermal).demand_rgb
            metrics[f"rise when {corruption}"] = (
                demand[patch].mean() - baseline.demand_rgb[patch].mean()
            )
        for key, value in metrics.items():
            history.setdefault(key, []).append(value / 255)
    return {key: float(np.mean(values)) for key, values in history.items()}
