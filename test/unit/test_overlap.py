"""Tests of the recognition of a model's training frames."""

from dataclasses import replace

import cv2
import numpy as np

from devtools.samples import write_frame
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_training.data.layouts import open_dataset, open_unlabelled_dataset
from spidermesh_training.data.overlap import (
    FRAMES_KEY,
    compute_fingerprint,
    encode_fingerprints,
    find_training_frames,
)


def test_resized_and_mirrored_copies_are_recognized(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
    trained, other = (cv2.resize(image, (256, 192)) for image in noise)
    frames = {"blank": trained * 0, "mirrored": trained[:, ::-1], "other": other}
    for name, image in (frames | {"resized": cv2.resize(trained, (128, 96))}).items():
        write_frame(tmp_path, name, [image])
    start = ModelFile.open(DEFAULT_MODEL)
    fingerprints = [compute_fingerprint(image, None) for image in (trained, frames["blank"])]
    encoded = encode_fingerprints({"mine": fingerprints}, start)
    assert "MSRS" in encoded
    file = replace(start, spec=start.spec.replace_fields(training={FRAMES_KEY: encoded}))
    samples = open_unlabelled_dataset(tmp_path).samples
    assert find_training_frames(file, samples) == {"mine": ["mirrored", "resized"]}


def test_mfnet_frames_that_msrs_shares_are_recognized(shared):
    samples = open_dataset(shared / "data/mfnet_subset").get_samples("val")
    trained = {path.stem for path in (shared / "data/msrs/train/rgb").iterdir()}
    expected = [sample.name for sample in samples if sample.name in trained]
    assert find_training_frames(ModelFile.open(DEFAULT_MODEL), samples) == {"MSRS": expected}
