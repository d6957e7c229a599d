"""Small generated datasets in the directory layouts of public benchmarks."""

import numpy as np

from devtools.samples import SMALL, render_frame, write_frame
from spidermesh_ros.media.images import write_image


def make_mfnet(root):
    """Write 4 train, 1 val and 1 test frame in MFNet's layout to `root`, and return it."""
    for index in range(6):
        rgb, thermal, labels = render_frame(index, SMALL)
        write_frame(root, f"{index:05}D", (np.dstack([rgb, thermal]), labels), ("images", "labels"))
    for split, indices in (("train", range(4)), ("val", [4]), ("test", [5])):
        (root / f"{split}.txt").write_text("".join(f"{index:05}D\n" for index in indices))
    return root


def make_pst900(root):
    """Write 3 train frames and 1 test frame in PST900's layout to `root`, and return it."""
    for index in range(4):
        rgb, thermal, labels = render_frame(index, SMALL)
        with_holes = thermal * (np.arange(SMALL[1]) % 40 > 0)
        frame = rgb, with_holes, with_holes.astype(np.uint16) * 99, labels % 5
        directories = ("rgb", "thermal", "thermal_raw", "labels")
        write_frame(root / ("train" if index < 3 else "test"), f"1_bag_{index}", frame, directories)
    return root


def make_cityscapes(root):
    """Write 2 train, 1 val and 1 test frame in Cityscapes' layout to `root`, and return it."""
    label_ids = np.array([7, 26, 24, 0, 3, 9, 9, 9, 9], np.uint8)
    for index, split in enumerate(["train", "train", "val", "test"]):
        rgb, _, labels = render_frame(index, SMALL)
        name = f"{split}/town/town_{index:06}_000019"
        write_image(root / f"leftImg8bit/{name}_leftImg8bit.png", rgb)
        write_image(root / f"gtFine/{name}_gtFine_color.png", rgb)
        write_image(
            root / f"gtFine/{name}_gtFine_labelIds.png", label_ids[labels] * (split != "test")
        )
    return root
