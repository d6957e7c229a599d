import numpy as np
import pytest

from devtools.logit_offsets import (
    choose_class_penalties,
    choose_person_offset,
    score_person_offsets,
)
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.scoring import score_labeller


def test_smallest_sufficient_offset_is_chosen():
    scores = {0.0: {"found": 80.0}, 0.25: {"found": 84.8}, 0.5: {"found": 90.0}}
    assert choose_person_offset(scores, minimum_found=85) == 0.25
    with pytest.raises(ValueError, match=r"no offset up to 0\.5"):
        choose_person_offset(scores, minimum_found=95)


@pytest.mark.slow
def test_zero_offset_reproduces_eval_and_larger_offsets_increase_recall(segmenter, shared):
    dataset = open_dataset(shared / "data/roadscene")
    scores = score_person_offsets(segmenter, dataset)
    expected = score_labeller(
        segmenter, dataset.create_class_map(segmenter.classes), dataset, dataset.get_samples("val")
    )
    assert scores[0] == expected["boxes"]["person"]
    assert scores[2]["found"] > scores[0]["found"]
    assert scores[2]["inside"] < scores[0]["inside"]


def test_only_over_segmented_class_is_penalized():
    labels = np.array([[0, 0, 0, 1, 1, 2, 2, 0]], np.uint8)
    logits = np.zeros((4, 1, 8), np.float32)
    logits[0] = 3
    logits[1, 0] = 0, 3.3, 3.9, 4.6, 6, 0, 0, 0  # two false positives, with margins up to 0.9
    logits[2, 0] = 0, 0, 0, 0, 0, 3.1, 5, 0  # correct, with a small margin
    logits[3, 0, 7] = 4  # scenery, which the labels lack
    np.testing.assert_array_equal(choose_class_penalties([(logits, labels)], 3), [0, 1, 0])
