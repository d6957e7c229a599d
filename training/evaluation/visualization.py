"""Visualizations of a data set's frames, for reports and previews."""

import base64

import cv2
import numpy as np

from spidermesh_ros.classes import Classes
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.media.images import encode_image
from spidermesh_ros.render.colors import create_palette, draw_overlay, render_thermal
from spidermesh_ros.render.mosaic import render_result_mosaic, render_titled_tile
from spidermesh_training.data.boxes import Box, get_box_window
from spidermesh_training.data.dataset import Dataset, DatasetFrame, Sample
from spidermesh_training.evaluation.predicted_masks import PredictedMasks
from spidermesh_training.evaluation.scoring import predict_sample

_CROP_SIZE = (160, 160)
_WHITE = (255, 255, 255)


def get_classes(source: Segmenter | PredictedMasks) -> Classes:
    """Return the classes of the labels that `source` predicts."""
    return source.classes if isinstance(source, PredictedMasks) else source.spec.classes


def render_frame_mosaic(
    source: Segmenter | PredictedMasks, dataset: Dataset, sample: Sample
) -> np.ndarray:
    """Segment `sample`, and render a mosaic of the result and the ground-truth mask and boxes."""
    frame = dataset.read_frame(sample)
    truth = render_labels(frame, dataset)
    for box in dataset.read_boxes(sample) or ():
        _draw_box(truth, box, create_palette(dataset.classes, vivid=True)[box.class_id].tolist())
    title = "Model-labelled" if dataset.file.model_labelled_by else "True labels"
    result = predict_sample(source, sample, frame)
    return render_result_mosaic(result, get_classes(source), truth, title)


def render_labels(frame: DatasetFrame, dataset: Dataset) -> np.ndarray:
    """Return a copy of the frame's RGB image, or else its thermal image, with labels overlaid."""
    image = frame.rgb
    if image is None:
        assert frame.thermal is not None
        image = render_thermal(frame.thermal)
    if frame.labels is None:
        return image.copy()
    return draw_overlay(image, frame.labels, dataset.classes)


def render_object_crops(
    frame: DatasetFrame, overlay: np.ndarray, boxes: list[Box]
) -> list[np.ndarray]:
    """Render one image per box: crops around it from `overlay` and thermal, side by side."""
    images = [overlay] if frame.thermal is None else [overlay, render_thermal(frame.thermal)]

    def render_crop(image: np.ndarray, box: Box) -> np.ndarray:
        centre = (box.corners[:2] + box.corners[2:]) / 2
        half_size = box.height * np.array([frame.size[0] / frame.size[1], 1])
        window = get_box_window(np.r_[centre - half_size, centre + half_size], frame.size)
        _draw_box(marked := image.copy(), box, _WHITE)
        return render_titled_tile(marked[window], "", size=_CROP_SIZE)

    return [np.hstack([render_crop(image, box) for image in images]) for box in boxes]


def encode_data_url(image: np.ndarray) -> str:
    """Encode an RGB `image` as a JPEG data URL."""
    return f"data:image/jpeg;base64,{base64.b64encode(encode_image(image, '.jpg')).decode()}"


def _draw_box(image: np.ndarray, box: Box, color: tuple[int, ...]) -> None:
    rows, columns = get_box_window(box.corners, image.shape)
    cv2.rectangle(image, (columns.start - 1, rows.start - 1), (columns.stop, rows.stop), color)
