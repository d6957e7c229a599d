"""Free space from class probabilities and image content."""

import numpy as np
import pytest
from world import FRAME_PERIOD_NS, LENS, ROAD, WALL, create_surroundings, get_range

from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result
from spidermesh_ros.synthetic.canvas import CLASS_NAMES, LABEL_IDS
from spidermesh_ros.synthetic.scene import Street

SIZE = 480, 640


def create_road_probabilities():
    """Return class probabilities at stride 4, with certain road below the horizon."""
    probabilities = np.full((len(CLASS_NAMES), 120, 160), 1e-5, np.float32)
    probabilities[ROAD, 57:] = probabilities[WALL, :57] = 1
    return probabilities


def create_probability_frame(probabilities, rgb=None, **settings):
    result = Result([np.log(probabilities)[None]], Letterbox(SIZE, SIZE), False)
    result.rgb = rgb
    surroundings = create_surroundings(**settings)
    return surroundings.frame(result, CLASS_NAMES, FRAME_PERIOD_NS, "camera", LENS)


def compute_scan(probabilities, rgb=None, **settings):
    return create_probability_frame(probabilities, rgb, **settings).scan()


def test_model_that_is_never_confident_is_named():
    frame = create_probability_frame(create_road_probabilities() + 0.005)
    assert np.isnan(get_range(frame.scan()))
    assert get_range(frame.collision_scan()) < 0.1
    assert "lower free_threshold" in str(frame.scan_errors[0])


def test_summed_probability_matches_softmax():
    logits = np.random.default_rng(0).normal(0, 3, (1, 5, 6, 8)).astype(np.float32)
    result = Result([logits], Letterbox((6, 8), (6, 8)), False)
    expected = 255 * np.exp(logits[0, [1, 3]]).sum(0) / np.exp(logits[0]).sum(0)
    np.testing.assert_allclose(
        result.compute_class_probability([1, 3]), expected, atol=2.1
    )  # quantized log-odds


def test_doubt_between_drivable_classes_is_free():
    probabilities = create_road_probabilities()
    probabilities[[ROAD, LABEL_IDS["pavement"]], 57:] = 0.5
    assert get_range(compute_scan(probabilities)) == np.inf


@pytest.mark.parametrize("width", [3, 60])
def test_uncertain_road_is_not_free(width):
    probabilities = create_road_probabilities()
    probabilities[0, 77:80, 79 : 79 + width] = 0.1
    assert get_range(compute_scan(probabilities)) == pytest.approx(8, rel=0.05)
    assert get_range(compute_scan(probabilities, free_threshold=0.8)) == np.inf


def test_gradual_border_of_large_obstacle_does_not_shorten_range():
    probabilities = create_road_probabilities()
    probabilities[WALL, :80], probabilities[WALL, 80] = 10, 0.1
    assert get_range(compute_scan(probabilities)) == pytest.approx(1.3 * 560 / 92, rel=0.02)


@pytest.mark.parametrize("grey_level", [0, 128, 255])
def test_blank_image_has_no_free_bearing_whatever_the_model(grey_level):
    street = Street(0).render_view(0).rgb
    assert get_range(compute_scan(create_road_probabilities(), street)) == np.inf
    scan = compute_scan(create_road_probabilities(), np.full_like(street, grey_level))
    assert not (scan.ranges > 0).any()
