"""Tests of data sets in the layouts of Ultralytics, Roboflow, Label Studio, COCO and others."""

import json
from itertools import groupby

import numpy as np
import pytest

from spidermesh_ros.classes import get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import write_image
from spidermesh_training.data.layouts import open_dataset

IMAGE = np.full((40, 80, 3), 90, np.uint8)
PERSON, ROAD = [20, 20, 40, 20, 40, 30, 20, 30], [0, 10, 80, 10, 80, 40, 0, 40]
MASK = np.zeros((40, 80), np.uint8)
MASK[10:], MASK[20:30, 20:40] = 2, 1
POLYGON_ROWS = "0 .25 .5 .5 .5 .5 .75 .25 .75\n1 0 .25 1 .25 1 1 0 1\n"
NAMES = "names: [person, road]\n"


def create_coco(file_name, **changes):
    categories = [("project", "none"), ("person", "project"), ("road", "project")]
    return {
        "images": [{"id": 5, "file_name": file_name, "height": 40, "width": 80}],
        "categories": [
            {"id": index, "name": name, "supercategory": parent}
            for index, (name, parent) in enumerate(categories)
        ],
        "annotations": [
            {"image_id": 5, "category_id": index, "segmentation": [points]} | changes
            for index, points in ((1, PERSON), (2, ROAD))
        ],
    }


def encode_brush(mask):
    bits = f"{mask.size * 4:032b}{7:05b}" + f"{15:04b}" * 4
    for value, run in groupby(np.repeat(mask.ravel() * 255, 4).tolist()):
        bits += f"100{len(list(run)) - 1:016b}{value:08b}"
    return np.packbits([int(bit) for bit in bits]).tolist()


def create_tasks(*values):
    results = [{"original_width": 80, "original_height": 40, "value": value} for value in values]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    return [{"data": {"image": "/data/upload/1/3fa41c07-a.png"}, "annotations": annotations}]


def create_yolo_files(images, labels):
    return {f"{images}/a.png": IMAGE, f"{labels}/a.txt": POLYGON_ROWS}


ULTRALYTICS = create_yolo_files("images/val", "labels/val")
MASK_LAYOUTS = {
    "ultralytics": ULTRALYTICS
    | {"mine.yaml": "path: ../datasets/mine\nval: images/val\ntest:\nnames: {1: road, 0: person}"},
    "ultralytics lists": ULTRALYTICS
    | {"dataset.yaml": f"val: [val.txt]\n{NAMES}", "val.txt": "C:\\data\\images\\val\\a.png\r\n"},
    "ultralytics masks": {
        "data.yaml": "val: images/val\nmasks_dir: masks\nnames: [background, person, road]\n"
        "label_mapping: {-1: ignore_label, 7: 1, 14: 2}",
        "images/val/a.png": IMAGE,
        "masks/val/a.png": MASK * 7,
    },
    "roboflow yolo": create_yolo_files("valid/images", "valid/labels")
    | {"data.yaml": f"val: ../valid/images\ntest: ../test/images\nnc: 2\n{NAMES}roboflow: {{}}"},
    "roboflow darknet": create_yolo_files("valid", "valid")
    | {"valid/_darknet.labels": "person\nroad"},
    "roboflow coco": {
        "train/_annotations.coco.json": create_coco("a.png"),
        "valid/_annotations.coco.json": create_coco("a.png"),
        "train/a.png": IMAGE[:9],
        "valid/a.png": IMAGE,
    },
    "roboflow masks": {
        "valid/_classes.csv": "Pixel Value, Class\n0, background\n1, person\n2, road",
        "valid/a_png.rf.0a.jpg": IMAGE,
        "valid/a_png.rf.0a_mask.png": MASK,
    },
    "coco": {
        "annotations/instances_val2017.json": create_coco("a.png"),
        "annotations/person_keypoints_val2017.json": create_coco("a.png"),
        "train2017/a.png": IMAGE[:9],
        "val2017/a.png": IMAGE,
    },
    "label studio yolo": create_yolo_files("images", "labels")
    | {"classes.txt": "person\nroad\n", "notes.json": {}},
    "label studio coco": {"result.json": create_coco("images\\3fa41c07-a.png"), "a.png": IMAGE},
    "label studio json": {
        "project.json": create_tasks(
            {"rle": encode_brush(MASK == 1), "brushlabels": ["person"]},
            {"points": [[0, 25], [100, 25], [100, 100], [0, 100]], "polygonlabels": ["road"]},
        ),
        "images/a.png": IMAGE,
    },
    "labelme": {
        "val/a.json": {
            "shapes": [{"label": "person", "points": PERSON}, {"label": "road", "points": ROAD}]
        },
        "val/a.png": IMAGE,
    },
}
BOX_FILES = {"images/val/a.png": IMAGE, "data.yaml": f"val: images/val\n{NAMES}"}
BOX_LAYOUTS = {
    "yolo": BOX_FILES | {"labels/val/a.txt": "0 .375 .625 .25 .25"},
    "yolo track": BOX_FILES | {"labels/val/a.txt": "0 .375 .625 .25 .25 17"},
    "yolo pose": BOX_FILES
    | {
        "labels/val/a.txt": "0 .375 .625 .25 .25 .3 .6 2 .4 .7 2",
        "data.yaml": f"val: images/val\nkpt_shape: [2, 3]\n{NAMES}",
    },
    "own layout with a polygon": {
        "dataset.yaml": "classes: [person, road]",
        "val/rgb/rgb_01.png": IMAGE,
        "val/boxes/1.txt": POLYGON_ROWS.splitlines()[0],
    },
    "coco": {
        "result.json": create_coco("a.png", segmentation=[], bbox=[20, 20, 20, 10], category_id=1),
        "images/a.png": IMAGE,
    },
    "label studio rotated": {
        "project.json": create_tasks(
            {"x": "50", "y": 50, "width": 12.5, "height": 50, "rotation": 90, "labels": ["person "]}
        ),
        "a.png": IMAGE,
    },
    "voc": {
        "Annotations/a.xml": "<annotation><object><name>person</name><bndbox><xmin>20</xmin>"
        "<ymin>20</ymin><xmax>40</xmax><ymax>30</ymax></bndbox></object></annotation>",
        "JPEGImages/a.jpg": IMAGE,
    },
}


@pytest.fixture
def open_files(tmp_path):
    def write_and_open_files(files, path=""):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, np.ndarray):
                write_image(tmp_path / name, content)
            else:
                text = content if isinstance(content, str) else json.dumps(content)
                (tmp_path / name).write_text(text)
        return open_dataset(tmp_path / path)

    return write_and_open_files


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_mask_layouts_give_identical_labels(layout, open_files):
    dataset = open_files(MASK_LAYOUTS[layout])
    assert get_class_names(dataset.classes) == ["background", "person", "road"]
    (sample,) = dataset.get_samples()
    np.testing.assert_array_equal(dataset.read_frame(sample).labels, MASK)


@pytest.mark.parametrize("layout", BOX_LAYOUTS)
def test_box_layouts_give_identical_boxes(layout, open_files):
    dataset = open_files(BOX_LAYOUTS[layout])
    (sample,) = dataset.get_samples()
    box = dataset.read_boxes(sample)[0]
    assert (dataset.classes[box.class_id].name, sample.labels) == ("person", None)
    np.testing.assert_allclose(box.corners, [0.25, 0.5, 0.5, 0.75])


def test_yolo_file_opens_with_thermal_partners_and_empty_images(open_files):
    files = MASK_LAYOUTS["ultralytics"] | {"images/val/b.png": IMAGE, "other.yaml": "names: [a]"}
    files |= {f"thermal/val/{name}_ir.png": MASK for name in "ab"}
    with pytest.raises(UserError, match="several YOLO files"):
        open_files(files)
    dataset = open_files(files, "mine.yaml")
    frame = dataset.read_frame(dataset.get_samples()[1])
    np.testing.assert_array_equal(frame.thermal, MASK)
    assert not frame.labels.any()


def test_images_in_a_thermal_directory_are_thermal(open_files):
    files = {"images_thermal_val/coco.json": create_coco("data/a.png"), "other/b.png": IMAGE}
    (sample,) = open_files(files | {"images_thermal_val/data/a.png": MASK}).get_samples("val")
    assert (sample.rgb, sample.thermal.name) == (None, "a.png")


def test_empty_annotation_file_is_named(open_files, caplog):
    open_files(BOX_LAYOUTS["voc"] | {"Annotations/b.xml": ""})
    assert "b.xml is empty" in caplog.text


def test_hidden_annotation_is_named(open_files, caplog):
    dataset = open_files({"a.json": create_coco("a.png", segmentation=[ROAD]), "a.png": IMAGE})
    dataset.read_frame(dataset.get_samples()[0])
    assert "a 'person' on a.png is covered" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BOX_FILES | {"labels/val/a.txt": "2 .5 .5 .1 .1"}, "line 1 .* from 0 to 1"),
        ({"_classes.csv": "Class;Pixel Value\nroad;x", "a_mask.png": MASK}, "not a pixel value"),
        ({"data.yaml": f"val: missing\n{NAMES}"}, "lists 'missing'"),
        ({"a.json": create_coco("a.png")}, "annotates a.png, which is not in"),
        ({"a.json": create_coco("a.png", image_id=6)}, "image_id 6"),
        ({"a.json": create_coco("a.png", segmentation=[[None, *ROAD[1:]]])}, "null, NaN"),
        ({"_classes.csv": "Pixel Value,Class", "a_mask.png": MASK, "a.png": IMAGE}, "not 0"),
    ],
)
def test_invalid_export_names_the_cause(files, message, open_files):
    with pytest.raises(UserError, match=message):
        open_files(files).get_samples()
