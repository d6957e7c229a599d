"""Dataset layouts, label encodings, frame selection and class files."""

import shutil

import numpy as np
import pytest
from PIL import Image
from trees import make_cityscapes, make_mfnet, make_pst900

from devtools.samples import SMALL, render_frame, write_classes, write_frame
from spidermesh_ros.classes import MFNET, ClassFile, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import read_image, write_image
from spidermesh_ros.render.colors import colorize_labels
from spidermesh_training.data.dataset import is_night
from spidermesh_training.data.labels import LabelReader
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.data.selection import select_frames
from spidermesh_training.recipe import load_recipe


def select_mfnet_frames(root, *changes):
    recipe = load_recipe("spidermesh-lite-ablation", [f"data={root}", "out=unused", *changes])
    return select_frames(open_dataset(root), recipe, get_class_names(MFNET), uses_thermal=True)


@pytest.mark.parametrize(
    ("name", "layout", "sizes"),
    [
        ("mfnet_subset", "own", {"train": 160, "val": 40}),
        ("camvid", "camvid", {"train": 367, "val": 101, "test": 233}),
        ("mfnet_native", "mfnet", {"train": 3}),
        ("msrs", "own", {"train": 975, "val": 108}),
    ],
)
def test_real_datasets_open(name, layout, sizes, shared):
    dataset = open_dataset(shared / "data" / name)
    assert dataset.layout == layout
    assert {split: len(dataset.get_samples(split)) for split in sizes} == sizes
    rgb, thermal, labels = dataset.read_frame(dataset.get_samples("train")[0])
    assert rgb.shape == (*labels.shape, 3)
    assert (thermal is None) == (layout == "camvid")
    assert set(np.unique(labels)) <= {*range(len(dataset.classes)), 255}


def test_four_channel_files_match_separate_files(shared):
    def read_frame(name):
        dataset = open_dataset(shared / "data" / name)
        samples = [sample for split in dataset.splits for sample in dataset.get_samples(split)]
        return dataset.read_frame(next(sample for sample in samples if sample.name == "00106D"))

    native, resaved = read_frame("mfnet_native"), read_frame("mfnet_subset")
    np.testing.assert_array_equal(native.thermal, resaved.thermal)
    assert np.abs(native.rgb.astype(int) - resaved.rgb).mean() < 4


def test_mfnet_list_accepts_bom_crlf_paths_and_duplicates(tmp_path):
    make_mfnet(tmp_path / "ir_seg_dataset")
    listing = "\ufeff00000D \r\n\r\n00000D_flip\r\nimages/00001D.png\r\n00000D\r\n"
    (tmp_path / "ir_seg_dataset/train.txt").write_bytes(listing.encode())
    dataset = open_dataset(tmp_path)
    plain, flipped, _ = map(dataset.read_frame, dataset.get_samples("train"))
    for image, mirrored in zip(plain, flipped, strict=True):
        np.testing.assert_array_equal(image[:, ::-1], mirrored)


def test_mirrored_frame_in_another_split_is_reported_as_leak(tmp_path):
    make_mfnet(tmp_path)
    (tmp_path / "test.txt").write_text("00001D_flip\n")
    with pytest.raises(UserError, match=r"train \(00001D.png\) and test"):
        select_mfnet_frames(tmp_path)


def test_pst900_msrs_and_cityscapes_open(tmp_path):
    pst = open_dataset(make_pst900(tmp_path / "pst"))
    assert (pst.layout, pst.scoring_split, len(pst.classes)) == ("pst900", "test", 5)

    rgb, thermal, labels = render_frame(0, SMALL)
    directories = ("vi", "ir", "Segmentation_labels")
    write_frame(
        tmp_path / "msrs/train", "00001N", (rgb, np.dstack([thermal] * 3), labels), directories
    )
    msrs = open_dataset(tmp_path / "msrs")
    (sample,) = msrs.get_samples("train")
    assert (msrs.layout, sample.get_time_of_day(None)) == ("msrs", "night")
    np.testing.assert_array_equal(msrs.read_frame(sample).thermal, thermal)

    cityscapes = open_dataset(make_cityscapes(tmp_path / "city"))
    decoded = cityscapes.read_frame(cityscapes.get_samples("train")[0]).labels
    names = get_class_names(cityscapes.classes)
    present = {names[i] if i < 255 else None for i in np.unique(decoded)}
    assert present == {"road", "car", "person", None}


def test_label_reader_decodes_ids_palette_grey_and_colors(tmp_path):
    labels = render_frame(0, SMALL).labels
    paletted = Image.fromarray(labels)
    paletted.putpalette(list(range(255, 0, -1)))
    paletted.save(tmp_path / "palette.png")
    colors = colorize_labels(labels, MFNET)
    encodings = {"ids": labels, "wide": labels.astype(np.uint16), "grey": np.dstack([labels] * 3)}
    encodings |= {"colors": colors, "rgba": np.dstack([colors, np.full_like(labels, 255)])}
    for name, image in encodings.items():
        write_image(tmp_path / f"{name}.png", image)
    for name in ("palette", *encodings):
        np.testing.assert_array_equal(
            LabelReader.from_classes(MFNET).read_labels(tmp_path / f"{name}.png"), labels
        )


def test_reordered_palette_is_decoded_by_color(tmp_path):
    labels, path = render_frame(0, SMALL).labels, tmp_path / "mask.png"
    reader = LabelReader.from_classes(MFNET)
    colored = colorize_labels(labels, MFNET)
    Image.fromarray(colored).convert("P", palette=Image.Palette.ADAPTIVE).save(path)
    assert not np.array_equal(Image.open(path), labels)
    np.testing.assert_array_equal(reader.read_labels(path), labels)

    colored[0, 0] = 9, 9, 9
    Image.fromarray(colored).convert("P", palette=Image.Palette.ADAPTIVE).save(path)
    with pytest.raises(UserError, match="palette"):
        reader.read_labels(path)

    # labelme's and VOC's palette gives id 3 the colour of MFNet's class 5.
    ids = Image.fromarray(np.array([[0, 3]], np.uint8))
    ids.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    ids.save(path)
    assert reader.read_labels(path).tolist() == [[0, 3]]


def test_binary_masks_map_255_to_class_1(tmp_path):
    write_classes(tmp_path, ["background", "person"])
    rgb, thermal, labels = render_frame(0, SMALL)
    write_frame(tmp_path / "val", "a", (rgb, thermal, (labels == 2).astype(np.uint8) * 255))

    def read_labels():
        dataset = open_dataset(tmp_path)
        return dataset.read_frame(dataset.get_samples("val")[0]).labels

    np.testing.assert_array_equal(read_labels(), labels == 2)
    # If another mask contains the id 1, 255 is the ignore label.
    write_frame(tmp_path / "val", "b", (rgb, thermal, (labels == 2).astype(np.uint8)))
    assert set(np.unique(read_labels())) == {0, 255}


def test_is_night_classifies_real_images(shared):
    paths = sorted((shared / "data/msrs/val/rgb").iterdir())
    assert np.mean([is_night(read_image(p)) == p.stem.endswith("N") for p in paths]) > 0.9
    assert not any(
        is_night(read_image(p)) for p in sorted((shared / "data/camvid/val").iterdir())[::9]
    )


def test_validation_reports_all_errors_at_once(dataset, cli_error, tmp_path):
    train = dataset / "train"
    (train / "thermal/0000D.png").unlink()
    write_image(train / "labels/0001N.png", np.zeros((10, 20), np.uint8))
    write_image(train / "labels/0002D.png", np.full(SMALL, 77, np.uint8))
    write_image(train / "labels/0003N.png", np.full((*SMALL, 3), (1, 2, 3), np.uint8))
    (train / "rgb/0004D.png").write_bytes(b"")
    for directory in ("rgb", "thermal", "labels"):
        shutil.copy(train / directory / "0005N.png", dataset / "val" / directory / "copy.png")
    report = cli_error("train", "finetune", f"data={dataset}", f"out={tmp_path / 'run'}", lines=7)
    for fragment in (
        "0000D.png has no thermal image",
        "0001N.png is 20x10",
        "0002D.png: unknown label id 77",
        "0003N.png: unknown label colour (1, 2, 3)",
        "0004D.png: not an image",
        "train (0005N.png) and val (copy.png)",
    ):
        assert fragment in report
    assert not (tmp_path / "run").exists()


def test_validation_never_uses_test_split(dataset):
    (dataset / "val").rename(dataset / "test")
    assert select_mfnet_frames(dataset).validation == []
    frames = select_mfnet_frames(dataset, "holdout=0.3")
    assert [sample.name for sample in frames.validation] == ["0004D", "0005N"]
    assert len(frames.labelled) == 4


@pytest.mark.parametrize("seed", range(5))
def test_hiding_labels_keeps_every_class(dataset, seed):
    write_image(dataset / "train/labels/0003N.png", np.full(SMALL, 8, np.uint8))
    frames = select_mfnet_frames(dataset, "semi.hide_labels=0.5", f"seed={seed}")
    assert (len(frames.labelled), len(frames.unlabelled)) == (3, 3)
    np.testing.assert_array_equal(
        frames.class_pixels > 0, select_mfnet_frames(dataset).class_pixels > 0
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_file_accepts_encodings_and_literal_names(encoding, tmp_path):
    text = "classes:\r\n  - no\r\n  - 007\r\n  - {name: Straße, color: [1, 2, 3]}\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    classes = ClassFile.from_file(tmp_path / "c.yaml").classes
    assert get_class_names(classes) == ["no", "007", "Straße"]
    assert len({entry.color for entry in classes}) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("classes: [a, b, a]", "'a' is listed 2 times"),
        ("clases: [a, b]", "did you mean 'classes'"),
        ("classes: [a, b]\nignore: 1", "id of a class"),
        ("classes: [a, b]\nformat: 2", "newer"),
        ("classes: [a, b]\nclasses: [c, d]", "line 2 repeats"),
        ("classes: [a, {name: b, color: [0, 0, 300]}]", "255"),
        ("classes: [a", "not valid YAML"),
        ("classes:\n- a\n- #1 sign", "entry 2 is empty; quote"),
        ("classes: [a, b]\nbackground: c", "neither a class nor 'none'"),
        ("classes: [a, b]\npartial: {1: [a, b]}", "free id"),
    ],
)
def test_invalid_class_file_error_names_cause(text, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        ClassFile.from_file(tmp_path / "c.yaml")


def test_class_name_starting_with_hash_and_digit_is_not_comment(tmp_path):
    (tmp_path / "c.txt").write_text("# my classes\n#road\nbackground\n#1 sign\nvehicle:car\n")
    names = get_class_names(ClassFile.from_file(tmp_path / "c.txt").classes)
    assert names == ["background", "#1 sign", "vehicle:car"]
