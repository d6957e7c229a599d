"""Record the bundled models' training frames, so that `spidermesh eval` recognizes them.

Usage: python scripts/training_frames.py DIRECTORY, which holds msrs, camvid and roadscene.
"""

import json
import sys
from pathlib import Path

from spidermesh_ros.media.images import read_image
from spidermesh_ros.models.model_file import list_bundled_models
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.data.overlap import (
    BUNDLED_FRAMES_PATH,
    compute_fingerprint,
    encode_fingerprints,
)

DATASETS = {"MSRS": "msrs", "CamVid": "camvid", "RoadScene": "roadscene"}

if __name__ == "__main__":
    fingerprints = {}
    for name, directory in DATASETS.items():
        samples = open_dataset(Path(sys.argv[1], directory)).get_samples("train")
        fingerprints[name] = [compute_fingerprint(read_image(s.rgb), None) for s in samples]
    models = dict.fromkeys(list_bundled_models(), tuple(DATASETS)) | {"mmfanet-camvid": ["CamVid"]}
    table = {"format": 1, "models": models, "datasets": encode_fingerprints(fingerprints)}
    BUNDLED_FRAMES_PATH.write_text(json.dumps(table, indent=1) + "\n")
