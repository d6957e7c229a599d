"""Cityscapes masks from its polygon annotations."""

import json

import cv2
import numpy as np


def rasterize_polygons(image_path, values, default):
    """Return a full-resolution uint8 mask for the Cityscapes image at `image_path`.

    `values` maps Cityscapes' label names to pixel values. All other pixels get `default`.
    """
    root, split, city = image_path.parents[3], *image_path.parts[-3:-1]
    name = image_path.name.replace("leftImg8bit.png", "gtFine_polygons.json")
    annotation = json.loads((root / "gtFine" / split / city / name).read_text())
    mask = np.full((annotation["imgHeight"], annotation["imgWidth"]), default, np.uint8)
    for item in annotation["objects"]:
        # As in Cityscapes' own masks, a license plate belongs to its vehicle.
        if not item.get("deleted") and item["label"] != "license plate":
            value = values.get(item["label"].removesuffix("group"), default)
            cv2.fillPoly(mask, [np.array(item["polygon"], np.int32)], value)
    return mask
