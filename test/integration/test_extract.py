"""Tests of `bag extract`, the CVAT round trip, and training and deploying on the result."""

import json
import zipfile

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.bags import RGB, START, THERMAL, convert_to_counts, generate_records, write_bag
from devtools.samples import (
    SMALL,
    compute_iou,
    create_raw_message,
    render_frame,
    write_registration,
)
from spidermesh_ros import Segmenter
from spidermesh_ros.classes import STREET, get_class_names
from spidermesh_ros.media.images import (
    decode_file,
    encode_image,
    read_cameras,
    read_image,
    write_image,
)
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.engine.initialization import ModelInitializer
from spidermesh_training.labelling.extract import choose_split
from spidermesh_training.labelling.frame_selection import select_informative_frames
from spidermesh_training.recipe import load_recipe

# CVAT assigns its own label colours and order.
CVAT_COLORS = {"background": (0, 0, 0)} | {
    name: (250 - 15 * index, 7, 9 * index)
    for index, name in enumerate(get_class_names(STREET)[:0:-1])
}


def write_cvat_export(path, masks, label_map=CVAT_COLORS):
    colors = np.array(
        [CVAT_COLORS.get(name, (0, 0, 0)) for name in get_class_names(STREET)], np.uint8
    )
    lines = [f"{name}:{r},{g},{b}::" for name, (r, g, b) in label_map.items()]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))
        for name, labels in masks.items():
            archive.writestr(f"SegmentationClass/{name}.png", encode_image(colors[labels], ".png"))
    return path


def list_frames(data, *splits, modality="rgb"):
    return sorted(path.stem for split in splits for path in data.glob(f"{split}/{modality}/*"))


def get_frame_number(name):
    return int(name.rpartition("_")[2])


@given(st.floats(0.1, 4000), st.integers(10, 400))
def test_adjacent_frames_are_never_split_between_train_and_val(duration, count):
    times = np.linspace(0, duration, count)
    splits = np.array([choose_split(time, duration, duration / count) for time in times])
    train, val = times[splits == "train"], times[splits == "val"]
    assert len(train)
    if len(val):
        assert np.abs(train[:, None] - val).min() >= min(2.9, duration / 11)
    if duration / count < 10:
        assert len(val)
        assert {"train", "val"} not in [set(splits[i : i + 2]) for i in range(count)]


def test_extract_skips_stationary_and_shutter_frames_by_default(cli, tmp_path):
    noise, records = np.random.default_rng(0), []
    for index in range(60):
        rgb, thermal, _ = render_frame(min(index, 39), SMALL)  # the vehicle stops at 39
        thermal = convert_to_counts(thermal) + noise.integers(0, 9, SMALL, np.uint16)
        if 10 < index < 20:
            thermal = records[-1][2]
        if 25 < index < 30:
            thermal = np.full(SMALL, 22_000, np.uint16)
        rgb = cv2.add(rgb, noise.integers(0, 3, rgb.shape, np.uint8))
        records += [(RGB, START + index / 10, rgb), (THERMAL, START + index / 10, thermal)]
    cli("bag", "extract", write_bag(tmp_path / "drive", records), "--out", tmp_path / "data")
    kept = set(map(get_frame_number, list_frames(tmp_path / "data", "*")))
    assert len(kept) > 15
    assert not kept & {*range(11, 20), *range(26, 30), *range(40, 60)}


@pytest.mark.parametrize("zoom", [1.5, 0.7], ids=["wider", "narrower"])
@pytest.mark.parametrize(
    "camera",
    [
        convert_to_counts,
        lambda grey: grey / np.float32(8) - 5,
        lambda grey: grey.astype(np.int16) - 40,
    ],
    ids=["counts", "degrees", "signed"],
)
def test_extracted_frames_yield_same_labels_as_live_frames(camera, zoom, segmenter, cli, tmp_path):
    size = (600, 800)  # larger than the network's input
    rgb, thermal, _ = render_frame(3, size)
    to_rgb = np.array([[zoom, 0, 400 * (1 - zoom)], [0, zoom, 300 * (1 - zoom)], [0, 0, 1]])
    # A wider thermal camera also covers a hot area outside the RGB field of view.
    raw = camera(cv2.warpPerspective(thermal, np.linalg.inv(to_rgb), size[::-1], borderValue=255))
    file = write_registration(tmp_path / "r.yaml", to_rgb, size, size)
    records = [
        (RGB, START, rgb),
        (THERMAL, START, create_raw_message(raw, "16SC1" * (raw.dtype == "i2"))),
    ]
    bag = write_bag(tmp_path / "drive", records)
    cli("bag", "extract", bag, "--registration", file, "--all", "--out", tmp_path / "data")
    stored = read_cameras(
        *(next(tmp_path.glob(f"data/*/{modality}/*")) for modality in ("rgb", "thermal"))
    )
    assert stored[1].dtype == raw.dtype
    live = Segmenter(segmenter.spec, segmenter.backend, open_camera_setup(file))(rgb, raw)
    assert compute_iou(live.labels, render_frame(3, size).labels, 1) > 0.4
    np.testing.assert_array_equal(segmenter(*stored).labels, live.labels)


@pytest.mark.parametrize("flipped", [RGB, THERMAL])
def test_recordings_with_identical_first_frame_are_both_extracted(flipped, cli, tmp_path):
    def read_image_files():
        return {path: path.read_bytes() for path in tmp_path.glob("data/*/[rt]*/*")}

    first = list(generate_records(5))
    second = [
        (topic, time, image[:, ::-1] if topic == flipped and time > START + 0.2 else image, *rest)
        for topic, time, image, *rest in first
    ]
    bags = [write_bag(tmp_path / name, records) for name, records in (("a", first), ("b", second))]
    snapshots = []
    for bag in (*bags, *bags):
        cli("bag", "extract", bag, "--all", "--out", tmp_path / "data")
        snapshots.append(read_image_files())
    assert snapshots[0].items() < snapshots[1].items()
    assert len(snapshots[1]) == 20
    assert snapshots[1] == snapshots[2] == snapshots[3]


def test_thermal_scaling_propagates_from_extraction_to_training(cli, cli_error, tmp_path):
    bag, data = write_bag(tmp_path / "drive", generate_records(10)), tmp_path / "data"
    fixed = ["--thermal-scaling=fixed", "--thermal-low=21000", "--all", "--out", data]
    cli("bag", "extract", bag, *fixed, "--thermal-high=26000")
    assert "another thermal" in cli_error("bag", "extract", bag, *fixed, "--thermal-high=27000")
    spec = ModelInitializer(load_recipe("finetune", ["data=d", "out=o"]), open_dataset(data)).spec
    assert spec.thermal.fixed_range == (21000, 26000)


def test_extract_handles_multiple_bags_unsafe_topic_names_and_reruns(cli, cli_error, tmp_path):
    data = tmp_path / "out/data"
    first = write_bag(tmp_path / "a/drive", generate_records(10))
    traversal_records = [(f"/../../x{topic}", *rest) for topic, *rest in generate_records(10)]
    second = write_bag(tmp_path / "b/drive", traversal_records)
    cli("bag", "extract", first, second, "--all", "--out", data)
    names = list_frames(data, "*")
    assert len(names) == 20
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "out"}
    manifest = json.loads((data / "manifest.json").read_text())
    assert manifest["frames"][names[0]]["rgb_stamp"] == START * 10**9
    assert {source["bag"] for source in manifest["sources"].values()} == {str(first), str(second)}

    label = data / f"train/labels/{names[0]}.png"
    write_image(label, render_frame(0, SMALL).labels)
    before = label.read_bytes()
    cli("bag", "extract", first.rename(tmp_path / "a/renamed"), second, "--select=4", "--out", data)
    assert (list_frames(data, "*"), label.read_bytes()) == (names, before)
    assert len(list_frames(data, "train", "val")) == 5
    assert [sample.name for sample in open_dataset(data).get_samples("train")] == names[:1]
    assert "not empty" in cli_error("bag", "extract", second, "--out", tmp_path / "a")
    assert "other classes" in cli_error("bag", "extract", second, "--classes=camvid", "--out", data)


def test_selection_prefers_uncertain_and_dissimilar_frames():
    descriptors, uncertainties = np.array([[0.0], [1], [50], [100]]), np.array([0.9, 0.8, 0.1, 0.3])
    assert select_informative_frames(descriptors, uncertainties, [], 2) == [0, 3]
    assert select_informative_frames(
        descriptors, uncertainties, [descriptors[0], descriptors[3]], 9
    ) == [2, 1, 0, 3]


@pytest.fixture
def prelabelled(cli, tmp_path):
    bag, data = write_bag(tmp_path / "drive", generate_records()), tmp_path / "data"
    cli("bag", "extract", bag, "--all", "--select=5", "--prelabel", "--out", data)
    return data


def test_unedited_prelabels_are_not_imported_by_default(prelabelled, cli, cli_error, tmp_path):
    data, masks = prelabelled, prelabelled / "cvat/model-labelled.zip"
    selected = list_frames(data, "train", "val")
    assert (len(selected), len(list_frames(data, "val"))) == (5, 1)
    assert max(map(get_frame_number, list_frames(data, "unlabelled"))) + 1 < min(
        map(get_frame_number, list_frames(data, "val"))
    )
    with zipfile.ZipFile(masks) as archive:
        assert (
            sorted(archive.read("ImageSets/Segmentation/default.txt").decode().split()) == selected
        )
        assert archive.read("labelmap.txt").startswith(b"background:0,0,0::\ncar:64,0,128::")
        drawn = decode_file(archive.read(f"SegmentationClass/{selected[0]}.png")).any(2)
        objects = decode_file(archive.read(f"SegmentationObject/{selected[0]}.png"))
        assert drawn.any()
        np.testing.assert_array_equal(objects > 0, drawn)
    assert "5 left out: still the model" in cli("bag", "import-labels", masks, "--into", data)
    assert "no labelled" in cli_error("eval", data, "--no-signal-loss", "--out", tmp_path / "eval")
    assert "5 imported" in cli("bag", "import-labels", masks, "--into", data, "--accept-untouched")


def test_polygon_prelabels_are_recognized_unless_edited(prelabelled, segmenter, cli, tmp_path):
    masks = {}
    for name in list_frames(prelabelled, "train"):
        cameras = (prelabelled / f"train/{modality}/{name}.png" for modality in ("rgb", "thermal"))
        labels = segmenter(*read_cameras(*cameras)).labels
        masks[name] = np.zeros_like(labels)
        for class_id in np.unique(labels)[1:]:
            mask = (labels == class_id).astype(np.uint8)
            polygons = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)[0]
            cv2.fillPoly(masks[name], polygons, int(class_id))
        assert (masks[name] != labels).any()
    drawn, erased, *_ = masks.values()
    drawn[:3, :3] = 7
    erased[erased == 1] = 0
    output = cli(
        "bag", "import-labels", write_cvat_export(tmp_path / "e.zip", masks), "--into", prelabelled
    )
    assert "2 imported" in output
    assert "2 left out: still the model" in output


def test_cvat_import_validates_masks_and_overwrites_only_with_replace(
    prelabelled, cli, cli_error, tmp_path
):
    data = prelabelled
    first, second, *_ = list_frames(data, "train")
    truth, other = render_frame(1, SMALL).labels, render_frame(9, SMALL).labels
    unselected = list_frames(data, "unlabelled")[0]

    def create_command(masks, *options, **export):
        archive = write_cvat_export(tmp_path / "e.zip", masks, **export)
        return "bag", "import-labels", archive, "--into", data, *options

    assert "not a frame" in cli_error(*create_command({first: truth, "../../stranger": truth}))
    assert "64x48, not 128x96" in cli_error(*create_command({first: truth[::2, ::2]}))
    assert "'deer'" in cli_error(
        *create_command({first: truth}, label_map=CVAT_COLORS | {"deer": (1, 1, 1)})
    )
    assert "not a valid zip" in cli_error(
        "bag", "import-labels", data / "dataset.yaml", "--into", data
    )
    assert not list_frames(data, "*", modality="labels")

    output = cli(*create_command({f"rgb/{first}": truth, second: truth * 0, unselected: truth}))
    assert "2 imported\n1 left out: nothing is drawn" in output
    assert list_frames(data, "train", modality="labels") == sorted([first, unselected])
    assert "another label already" in cli(*create_command({first: other}))
    np.testing.assert_array_equal(read_image(data / f"train/labels/{first}.png"), truth)
    cli(*create_command({first: other}, "--replace"))
    np.testing.assert_array_equal(read_image(data / f"train/labels/{first}.png"), other)


@pytest.mark.slow
def test_model_trained_on_extracted_real_frames_runs_in_node(shared, harness, cli, tmp_path):
    source = open_dataset(shared / "data/mfnet_subset")
    real = [source.read_frame(sample) for sample in source.get_samples("train")[::5]]
    to_thermal = np.array([[0.55, 0.02, -20], [-0.02, 0.55, 6], [0, 0, 1]])
    raws = [
        convert_to_counts(cv2.warpPerspective(frame.thermal, to_thermal, (320, 256)))
        for frame in real
    ]
    records = []
    for index, (frame, raw) in enumerate(zip(real, raws, strict=True)):
        time = START + index / 5
        records += [
            (THERMAL, time, raw),
            (RGB, time + 0.01, frame.rgb),
            (RGB, time + 0.11, frame.rgb),
        ]
    bag, data = write_bag(tmp_path / "drive", records), tmp_path / "data"
    registration = tmp_path / "registration.yaml"

    cli("calibrate", bag, "--out", registration)
    cli("bag", "extract", bag, "--registration", registration, "--select=15", "--out", data)
    masks = {
        name: real[get_frame_number(name) // 2].labels for name in list_frames(data, "train", "val")
    }
    cli("bag", "import-labels", write_cvat_export(tmp_path / "e.zip", masks), "--into", data)
    changes = ["steps=6", "batch_size=2", "validations=1", f"semi.unlabelled={data}/unlabelled"]
    output = cli("train", "finetune", f"data={data}", f"out={tmp_path}/run", *changes)
    assert "12 labelled frames" in output
    model = tmp_path / "run/model.safetensors"
    cli("eval", data, "--model", model, "--no-signal-loss", "--out", tmp_path / "eval")
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["miou"] > 25

    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(base={"device": "cpu"}, model=model, registration=registration, timeout=30)
    index = int(np.argmax([(frame.labels == 1).sum() for frame in real]))
    images = {"rgb": real[index].rgb, "thermal": raws[index]}
    harness.repeat_until(
        lambda: harness.send_images(images),
        lambda: labels and harness.report["mode"] == "fused",
        0.2,
    )
    assert compute_iou(decode_raw(labels[-1]), real[index].labels, 1) > 0.6
