"""Tests of label import from CVAT, labelme and COCO, with special characters in class names."""

import base64
import json
import zipfile

import numpy as np
import pytest
import yaml
from pycocotools import mask as coco_mask

from devtools.bags import generate_records, write_bag
from devtools.samples import SMALL
from spidermesh_ros.media.images import encode_image, read_image
from spidermesh_training.data.annotations.shapes import list_original_stems, parse_image_url

SHAPES = {
    "vehicle:car": [10.2, 20.7, 70.4, 25.1, 60, 80.5, 5, 70],
    "#1 sign": [50, 10, 90, 10, 90, 40, 50, 40],
}
CLASSES = ["other", "vehicle:car", "#1 sign", "person", "Person"]


@pytest.fixture
def extract_dataset(cli, tmp_path):
    def run_extract(classes=CLASSES, *options, **fields):
        (tmp_path / "data").mkdir()
        class_file = yaml.safe_dump({"classes": classes, **fields})
        (tmp_path / "data/dataset.yaml").write_text(class_file)
        bag = write_bag(tmp_path / "drive", generate_records(5))
        output = cli("bag", "extract", bag, "--all", *options, "--out", tmp_path / "data")
        return tmp_path / "data", min(tmp_path.glob("data/train/rgb/*")).stem, output

    return run_extract


def encode_rle(name):
    return coco_mask.frPyObjects([SHAPES[name]], *SMALL)[0]


def create_expected_labels(background_id=0):
    labels = np.full(SMALL, background_id, np.uint8)
    for name in SHAPES:
        labels[coco_mask.decode(encode_rle(name)) > 0] = CLASSES.index(name)
    return labels


def write_cvat_export(directory, frame):
    colors = np.array([(0, 0, 0), (9, 9, 200), (200, 9, 9)], np.uint8)
    with zipfile.ZipFile(directory / "export.zip", "w") as archive:
        lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "vehicle_car:9,9,200::"]
        archive.writestr("labelmap.txt", "\r\n".join([*lines, "#1 sign:200,9,9::"]))
        archive.writestr("SegmentationClass\\Thumbs.db", b"\xd0\xcf")
        archive.writestr(
            f"SegmentationClass\\{frame}.png",
            encode_image(colors[create_expected_labels()], ".png"),
        )
    return directory / "export.zip"


def write_labelme_export(directory, frame, shape_type="rectangle"):
    car = {"label": "vehicle:car", "points": np.reshape(SHAPES["vehicle:car"], (-1, 2)).tolist()}
    mask = base64.b64encode(encode_image(np.ones((30, 40), np.uint8), ".png")).decode()
    other = {
        "label": "#1 sign",
        "shape_type": shape_type,
        "points": [[50, 10], [90, 40]],
        "mask": mask,
    }
    (directory / "drawn").mkdir()
    values = {"shapes": [car, other], "imageHeight": SMALL[0], "imageWidth": SMALL[1]}
    (directory / f"drawn/{frame}.json").write_text(json.dumps(values))
    return directory / "drawn"


def write_coco_export(directory, frame, as_rle=False):
    def create_segmentation(name):
        return (
            encode_rle(name) | {"counts": encode_rle(name)["counts"].decode()}
            if as_rle
            else [SHAPES[name]]
        )

    values = {
        "images": [{"id": 7, "file_name": f"{frame}_png.rf.0a1b.jpg", "height": 96, "width": 128}],
        "categories": [{"id": 30 + n, "name": name} for n, name in enumerate([*SHAPES, "unused"])],
        "annotations": [
            {"image_id": 7, "category_id": 30 + n, "segmentation": create_segmentation(name)}
            for n, name in enumerate(SHAPES)
        ],
    }
    (directory / "coco.json").write_text(json.dumps(values))
    return directory / "coco.json"


EXPORT_WRITERS = {
    "cvat": write_cvat_export,
    "labelme": write_labelme_export,
    "labelme mask": lambda *arguments: write_labelme_export(*arguments, shape_type="mask"),
    "coco": write_coco_export,
    "coco rle": lambda *arguments: write_coco_export(*arguments, as_rle=True),
}


@pytest.mark.parametrize(("background", "background_id"), [("other", 0), ("none", 255)])
@pytest.mark.parametrize("tool", EXPORT_WRITERS)
def test_all_export_formats_import_identical_labels(
    tool, background, background_id, extract_dataset, cli, tmp_path
):
    data, frame, _ = extract_dataset(background=background)
    assert "1 imported" in cli(
        "bag", "import-labels", EXPORT_WRITERS[tool](tmp_path, frame), "--into", data
    )
    stored = read_image(data / f"train/labels/{frame}.png")
    np.testing.assert_array_equal(stored, create_expected_labels(background_id))


def test_import_rejects_undefined_background_and_invalid_exports(
    extract_dataset, cli_error, tmp_path
):
    data, frame, _ = extract_dataset()
    export = write_labelme_export(tmp_path, frame, shape_type="line")
    assert "`background: CLASS`" in cli_error("bag", "import-labels", export, "--into", data)
    with (data / "dataset.yaml").open("a") as class_file:
        class_file.write("background: other\n")
    assert "draw it as a polygon" in cli_error("bag", "import-labels", export, "--into", data)
    (export / f"{frame}.json").write_text('{"shapes": [{"points": [')
    assert "not valid" in cli_error("bag", "import-labels", export, "--into", data)
    assert "holds no masks" in cli_error("bag", "import-labels", data / "train", "--into", data)
    assert not list(data.glob("*/labels/*"))


def test_prelabels_match_synonyms_and_use_valid_cvat_names(extract_dataset, cli):
    classes = ["background", "pedestrian", "vehicle:car", "deer"]
    data, _, output = extract_dataset(classes, "--prelabel", "--map=car=vehicle:car")
    assert "car=vehicle:car, unlabeled=background, person=pedestrian" in output
    assert "Only in the data: deer" in output
    labels = json.loads((data / "cvat/labels.json").read_text())
    assert [(label["name"], label["type"]) for label in labels][1] == ("vehicle_car", "any")
    masks = data / "cvat/model-labelled.zip"
    cli("bag", "import-labels", masks, "--into", data, "--accept-untouched")
    assert set(np.unique([read_image(path) for path in data.glob("*/labels/*")])) == {0, 1, 2}


@pytest.mark.parametrize(
    "template",
    [
        "images\\3fa41c07-{}.png",
        "images/0b1c2d3e__3fa41c07-{}.png",
        "/data/local-files/?d=my%20frames%2F{}.png",
        "https://storage.invalid/3fa41c07-{}.png?signature=a.b/c",
        "3fa41c07-{}_png.rf.0a1b.jpg",
    ],
)
def test_renamed_frames_are_recognized(template):
    frame = "12345678-2_000001"
    assert frame in list_original_stems(parse_image_url(template.format(frame)).stem)


def test_yolo_export_with_prefixed_names_keeps_the_enclosed_polygon(extract_dataset, cli, tmp_path):
    data, frame, _ = extract_dataset(["background", "person", "road"])
    (tmp_path / "export/labels").mkdir(parents=True)
    (tmp_path / "export/classes.txt").write_text("Road\nPerson\n")
    rows = "1 .25 .5 .5 .5 .5 .75 .25 .75\n0 0 .25 1 .25 1 1 0 1\n"
    (tmp_path / f"export/labels/3fa41c07-{frame}.txt").write_text(rows)
    cli("bag", "import-labels", tmp_path / "export", "--into", data)
    expected = np.zeros(SMALL, np.uint8)
    expected[24:], expected[48:72, 32:64] = 2, 1
    np.testing.assert_array_equal(read_image(data / f"train/labels/{frame}.png"), expected)
