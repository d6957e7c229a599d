"""Converts the street models' data sets to data sets with the street classes and partial labels.

`python scripts/street/prepare_data.py DATA_DIRECTORY OUTPUT_DIRECTORY`

DATA_DIRECTORY holds `camvid`, `cityscapes`, `idd20k_lite` and `freiburg_forest_annotated`,
and the results of `spidermesh teach` in `taught/roadscene`, `taught/camel` and `taught/unlabelled`.
MSRS needs no conversion.
"""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
from cityscapes_polygons import rasterize_polygons

from spidermesh_ros.classes import NO_LABEL, STREET, ClassFile, get_class_names
from spidermesh_ros.media.images import read_image, write_image
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.labels import LabelSets

CLASS_NAMES = get_class_names(STREET)
# Each mapping gives the street classes that a source's label allows. Other labels allow all.
NOT_GROUND = " ".join(name for name in CLASS_NAMES if name not in ("road", "pavement"))
CAMVID = {
    0: "sky",
    1: "building",
    2: "unlabeled car_stop color_cone",
    3: "road",
    4: "pavement",
    5: "vegetation",
    6: "unlabeled",
    7: "unlabeled",
    8: "car",
    9: "person",
    10: "person bike",
}
CITYSCAPES = {
    "static": "unlabeled building car_stop color_cone",
    "dynamic": NOT_GROUND,
    "ground": "road pavement unlabeled",
    "road": "road",
    "sidewalk": "pavement",
    "parking": "road pavement",
    "guard rail": "guardrail unlabeled",
    "bridge": "building unlabeled",
    "pole": "unlabeled car_stop",
    "sky": "sky",
    **dict.fromkeys(("building", "wall", "tunnel"), "building"),
    **dict.fromkeys(("fence", "traffic light", "traffic sign"), "unlabeled"),
    **dict.fromkeys(("vegetation", "terrain"), "vegetation"),
    **dict.fromkeys(("person", "rider"), "person"),
    **dict.fromkeys(("car", "truck", "bus", "caravan"), "car"),
    **dict.fromkeys(("trailer", "train"), "car unlabeled"),
    **dict.fromkeys(("motorcycle", "bicycle"), "bike"),
}
IDD = {
    0: "road",
    1: "pavement unlabeled vegetation road",
    2: "person unlabeled",
    3: "car bike",
    4: "unlabeled building car_stop color_cone guardrail",
    5: "building vegetation unlabeled",
    6: "sky",
}
FOREST = {  # by BGR color
    (170, 170, 170): "road pavement",
    (0, 255, 0): "vegetation",
    (51, 102, 102): "vegetation",
    (0, 60, 0): "vegetation",
    (255, 120, 0): "sky",
    (0, 0, 0): NOT_GROUND,
}
MODEL_LABELLED = dict(enumerate(CLASS_NAMES))
# Where all people have a box, the label for "no object" excludes them. Trucks may have no box.
NO_OBJECT = {254: " ".join(name for name in CLASS_NAMES if name != "person")}


class DatasetWriter:
    """Writes one data set to `directory`. `mapping` has each source label's classes."""

    def __init__(self, directory, mapping, model_labelled_by=None):
        self.directory, sets = directory, LabelSets(len(STREET))
        self.labels = {
            key: sets.get_label([CLASS_NAMES.index(name) for name in names.split()])
            for key, names in mapping.items()
        }
        partial = {key: [CLASS_NAMES[i] for i in sorted(ids)] for key, ids in sets.sets.items()}
        file = ClassFile(classes=STREET, partial=partial, model_labelled_by=model_labelled_by)
        file.write_yaml(directory / "dataset.yaml")

    def read_ids(self, path):
        table = np.full(256, NO_LABEL, np.uint8)
        table[list(self.labels)] = list(self.labels.values())
        return table[cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)]

    def read_colors(self, path):
        colors = cv2.imread(str(path))
        labels = np.full(colors.shape[:2], NO_LABEL, np.uint8)
        for color, label in self.labels.items():
            labels[cv2.inRange(colors, color, color) > 0] = label
        return labels

    def add_frame(self, stem, labels, rgb, thermal=None):
        """`rgb` and `thermal` are paths or None. The labels are resized to the images."""
        for camera, path in (("rgb", rgb), ("thermal", thermal)):
            if path:
                (self.directory / "train" / camera).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self.directory / "train" / camera / f"{stem}{path.suffix}")
        size = read_image(rgb or thermal).shape[1::-1]
        labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
        write_image(self.directory / "train" / "labels" / f"{stem}.png", labels)


def list_files(root, pattern):
    if not (paths := sorted(root.glob(pattern))):
        sys.exit(f"error: no file matches {root / pattern}")
    return track_progress(paths, pattern, len(paths))


def find_paired_file(path, directory_name):
    return next((path.parents[1] / directory_name).glob(f"{path.stem}.*"), None)


def convert_mask_datasets(root, output_directory):
    writer = DatasetWriter(output_directory / "camvid", CAMVID)
    for path in list_files(root, "camvid/train/*"):
        writer.add_frame(path.stem, writer.read_ids(find_paired_file(path, "trainannot")), path)
    writer = DatasetWriter(output_directory / "cityscapes", CITYSCAPES)
    for path in list_files(root, "cityscapes/leftImg8bit/train/*/*.png"):
        writer.add_frame(path.stem, rasterize_polygons(path, writer.labels, NO_LABEL), path)
    writer = DatasetWriter(output_directory / "idd", IDD)
    for path in list_files(root, "idd20k_lite/gtFine/train/*/*[0-9]_label.png"):
        stem, drive = path.stem.removesuffix("_label"), path.parent.name
        image = root / f"idd20k_lite/leftImg8bit/train/{drive}/{stem}_image.jpg"
        writer.add_frame(f"{drive}_{stem}", writer.read_ids(path), image)
    writer = DatasetWriter(output_directory / "forest", FOREST)
    for path in list_files(root, "freiburg_forest_annotated/train/GT_color/*.png"):
        stem = path.stem.partition("_")[0]
        image = next(path.parents[1].glob(f"rgb/{stem}_*.jpg"))
        writer.add_frame(stem, writer.read_colors(path), image)


def convert_model_labelled_datasets(root, output_directory):
    # The detector misses some people in `unlabelled`, and some in CAMEL have no box.
    for name, no_object in (("roadscene", NO_OBJECT), ("unlabelled", {}), ("camel", {})):
        teacher = ClassFile.from_file(root / f"taught/{name}/dataset.yaml").model_labelled_by
        writer = DatasetWriter(output_directory / name, MODEL_LABELLED | no_object, teacher)
        for path in list_files(root, f"taught/{name}/*/labels/*.png"):
            cameras = find_paired_file(path, "rgb"), find_paired_file(path, "thermal")
            writer.add_frame(path.stem, writer.read_ids(path), *cameras)


if __name__ == "__main__":
    data_directory, output_directory = map(Path, sys.argv[1:])
    convert_mask_datasets(data_directory, output_directory)
    convert_model_labelled_datasets(data_directory, output_directory)
