"""Measures how much of real frames the visibility mask hides.

python scripts/visibility_rates.py DIRECTORY...    each with aligned rgb/ and thermal/
"""

import sys
from pathlib import Path

import numpy as np

from spidermesh_ros.media.images import pair_directories, read_cameras
from spidermesh_ros.sensors.monitoring.validity import compute_visibility_mask


def main():
    for directory in map(Path, sys.argv[1:]):
        files = pair_directories(directory / "rgb", directory / "thermal").values()
        masks = {"RGB": [], "thermal": [], "both": []}
        for rgb, thermal in (read_cameras(*paths) for paths in files):
            masks["RGB"].append(compute_visibility_mask(rgb, None))
            masks["thermal"].append(compute_visibility_mask(None, thermal))
            masks["both"].append(masks["RGB"][-1] | masks["thermal"][-1])
        print(f"{directory}: {len(files)} pairs")
        for name, stack in masks.items():
            blank_count = sum(not mask.any() for mask in stack)
            hidden = 1 - np.mean([mask[len(mask) // 2 :] for mask in stack])
            print(f"  {name}: {blank_count} blank, {hidden:.1%} of the lower half hidden")


if __name__ == "__main__":
    main()
