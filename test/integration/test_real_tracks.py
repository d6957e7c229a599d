"""Instances and tracks with the default model on real data."""

from collections import Counter

import cv2
from world import FRAME_PERIOD_NS, create_surroundings

from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.scoring import score_frames, summarize_scores


def test_crowd_has_stable_track_for_each_near_group(shared, segmenter):
    surroundings, frame_counts, near_counts = create_surroundings(), Counter(), []
    for index, path in enumerate(sorted((shared / "data/clips/crowd/rgb").iterdir())):
        rgb = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        thermal = cv2.imread(str(path.parents[1] / "thermal" / path.name), cv2.IMREAD_GRAYSCALE)
        result, stamp = segmenter(rgb, thermal), index * FRAME_PERIOD_NS
        frame = surroundings.frame(result, segmenter.classes, stamp, "camera", None)
        objects = frame.objects().objects
        assert min(item.score for item in objects) >= 0.7
        frame_counts.update(item.id for item in objects)
        near_counts.append(sum(o.category == "person" and o.box.height > 140 for o in objects))
    assert min(near_counts) >= 4
    assert sum(count == 20 for count in frame_counts.values()) >= 5
    assert sum(count <= 3 for count in frame_counts.values()) <= 2


def test_object_precision_and_recall_of_people(shared, segmenter):
    dataset = open_dataset(shared / "data/m3fd")
    class_map, samples = dataset.create_class_map(segmenter.classes), dataset.get_samples("val")
    frames = score_frames(
        {"": segmenter}, class_map, dataset, samples[::3], geometry=GeometrySettings()
    )
    people = summarize_scores(frames[""], class_map)["objects"]["person"]
    assert people["precision"] >= 80
    assert people["f1"] >= 60
