"""Tests whether 16-bit inference preserves the results, which depends on the weights."""

import cv2
import numpy as np

from spidermesh_ros.inference.backends.base import Backend
from spidermesh_ros.inference.preprocess import preprocess_images
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.synthetic.scene import Street

_MIN_LABEL_AGREEMENT = 0.995
_MAX_MEAN_ERROR = 2  # of 255


def check_backends_agree(candidate: Backend, reference: Backend, spec: ModelSpec) -> bool:
    """Return whether both back ends agree on a synthetic frame by day and one at night."""
    # A range in the units of the user's camera would not suit these frames.
    handling = spec.replace_thermal({"fixed_range": None, "min_span": None}).thermal
    for daylight in (1, 0):
        view = Street().render_view(2 + daylight, daylight)
        rgb, thermal = (cv2.resize(image, spec.input_size[::-1]) for image in view[:2])
        frame = preprocess_images(rgb, thermal, spec.input_size, handling)
        inputs = *frame.create_network_inputs(), frame.letterbox
        result, expected = candidate(*inputs), reference(*inputs)
        if np.mean(result.labels == expected.labels) < _MIN_LABEL_AGREEMENT:
            return False
        for name in ("confidence", "demand_rgb", "demand_thermal"):
            image, expected_image = getattr(result, name), getattr(expected, name)
            if image is not None and cv2.absdiff(image, expected_image).mean() > _MAX_MEAN_ERROR:
                return False
    return True
