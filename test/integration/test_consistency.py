"""The RGB-thermal consistency monitor, and the mask of the robot's own body."""

import cv2
import numpy as np
import pytest

from devtools.bags import RGB, THERMAL, generate_records, read_bag, write_bag
from devtools.samples import SMALL, create_raw_message, render_frame, write_registration
from spidermesh_ros import Segmenter
from spidermesh_ros.cli.main import run_command
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import pair_directories, read_cameras, read_image, write_image
from spidermesh_ros.pipeline.diagnostics import find_problems, get_mode
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer

RATE = 10
FAST_OPTIONS = ["--input-size", *SMALL, "--device=cpu"]


def render_street(index):
    return render_frame(index % 12, SMALL)[:2]


def blur_image(image):
    return cv2.GaussianBlur(image, (0, 0), image.shape[1] / 40)


class Cameras:
    def __init__(self, scene=render_street, watch_mode="act", registration=None, **options):
        self.rig = Rig(Pairer(), open_camera_setup(registration, **options), True, watch_mode)
        self._scene, self._index = scene, 0

    def play_frames(self, seconds, corrupt=lambda rgb, thermal: (rgb, thermal)):
        """Return the emitted pairs. `corrupt` may return a list, for several publishers."""
        emitted = []
        for _ in range(round(seconds * RATE)):
            self._index += 1
            images = corrupt(*self._scene(self._index))
            for camera, frames in zip(("rgb", "thermal"), images, strict=True):
                for publisher_index, image in enumerate(
                    frames if isinstance(frames, list) else [frames]
                ):
                    now = self._index / RATE + publisher_index / 30
                    emitted += self.rig.receive_image(
                        camera, create_raw_message(image, stamp=9 + now), now
                    )
                    self.rig.sample_latest_pair()
        return emitted

    def collect_modes(self, *arguments):
        return {pair.mode for pair in self.play_frames(*arguments)}

    @property
    def problem_text(self):
        problems = find_problems(self.rig, {"rgb": "/a", "thermal": "/b"}, self._index / RATE)
        return " ".join(problem.format_text() for problem in problems)


CORRUPTIONS = {
    "black-hot": (lambda r, t: (r, 255 - t), "corrected"),
    "mirrored left to right": (lambda r, t: (r, t[:, ::-1]), "corrected"),
    "mirrored top to bottom": (lambda r, t: (r, t[::-1]), "corrected"),
    "upside down": (lambda r, t: (r, np.roll(t, 6, 1)[::-1, ::-1]), "corrected"),
    "10 pixels to the right": (lambda r, t: (r, np.roll(t, 10, 1)), "corrected"),
    "5 pixels up": (lambda r, t: (r, np.roll(t, -5, 0)), "corrected"),
    "thermal image is blurred": (lambda r, t: (r, blur_image(t)), "rgb_only"),
    "RGB image is blurred": (lambda r, t: (blur_image(r), t), "fused"),
    "alternate on the thermal topic": (lambda r, t: (r, [t, t[::-1]]), "rgb_only"),
    "alternate on the RGB topic": (lambda r, t: ([r, r[::-1]], t), "thermal_only"),
}


@pytest.mark.parametrize("fragment", CORRUPTIONS)
def test_inconsistent_camera_is_reported_and_corrected_or_excluded_until_fixed(fragment):
    corrupt, expected_mode = CORRUPTIONS[fragment]
    cameras = Cameras()
    assert cameras.collect_modes(2) == {"fused"}
    cameras.play_frames(3, corrupt)
    pairs = cameras.play_frames(1, corrupt)
    if expected_mode == "corrected":
        expected_mode, interior = "fused", np.s_[10:-10, 10:-10]
        actual, expected = pairs[-1].thermal.image, render_street(60)[1]
        np.testing.assert_array_equal(actual[interior], expected[interior])
    assert {pair.mode for pair in pairs} == {expected_mode} == {get_mode(cameras.rig, 6)}
    assert fragment in cameras.problem_text
    cameras.play_frames(4)
    assert (cameras.collect_modes(1), cameras.problem_text) == ({"fused"}, "")


@pytest.mark.parametrize(("shift", "expected_mode"), [(5, "fused"), (12, "rgb_only")])
def test_calibrated_camera_is_excluded_only_for_large_shift(shift, expected_mode, tmp_path):
    cameras = Cameras(registration=write_registration(tmp_path / "r.yaml", np.eye(3)))
    pairs = cameras.play_frames(3, lambda r, t: (r, np.roll(t, shift, 1)))
    assert (pairs[-1].mode, f"{shift} pixels" in cameras.problem_text) == (expected_mode, True)


def test_correction_that_cannot_be_confirmed_becomes_exclusion():
    cameras = Cameras()
    cameras.play_frames(3, CORRUPTIONS["mirrored left to right"][0])
    unrelated = cameras.play_frames(5, lambda r, t: (r, cv2.resize(t.T, SMALL[::-1])))
    assert unrelated[-1].mode == "rgb_only"


def test_unmatched_camera_is_excluded_only_while_scene_is_lit():
    def rotate_thermal(rgb, thermal):
        return rgb, cv2.warpAffine(thermal, cv2.getRotationMatrix2D((64, 48), 35, 1.9), (128, 96))

    cameras = Cameras()
    cameras.play_frames(2)
    assert cameras.play_frames(5, rotate_thermal)[-1].mode == "rgb_only"
    assert "match none" in cameras.problem_text
    assert cameras.play_frames(2, lambda r, t: rotate_thermal(r // 8, t))[-1].mode == "fused"


def test_dark_or_textureless_scenes_are_not_inconsistent():
    noise = np.random.default_rng(0)

    def darken_scene(rgb, thermal):
        return noise.integers(0, 30, rgb.shape, np.uint8) + np.uint8(rgb > 250), thermal[:, ::-1]

    def render_wall(rgb, thermal):
        slope = np.linspace(100, 130, SMALL[1]) + noise.normal(0, 0.4, SMALL)
        return np.dstack([slope] * 3).astype(np.uint8), (slope * 9 + 28_000).astype(np.uint16)

    for corrupt in (darken_scene, render_wall):
        cameras = Cameras()
        cameras.play_frames(6, corrupt)
        assert not cameras.rig.inconsistencies
        assert "RGB image has no scene content" in cameras.problem_text


def test_warn_mode_only_reports_and_palette_setting_fixes_black_hot(segmenter):
    black_hot = CORRUPTIONS["black-hot"][0]
    for options, is_reported in (({"watch_mode": "warn"}, True), ({"watch_mode": "none"}, False)):
        cameras = Cameras(**options)
        assert (cameras.collect_modes(3, black_hot), bool(cameras.problem_text)) == (
            {"fused"},
            is_reported,
        )
    cameras = Cameras(thermal_palette="black_hot")
    assert (cameras.collect_modes(3, black_hot), cameras.problem_text) == ({"fused"}, "")
    configured = Segmenter(segmenter.spec, segmenter.backend, cameras.rig.camera_setup)
    np.testing.assert_array_equal(
        configured(*black_hot(*render_street(0))).labels, segmenter(*render_street(0)).labels
    )


@pytest.mark.parametrize("size", [(1, 1), (40, 33), (33, 900), SMALL])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f4", "f8"])
def test_monitor_accepts_any_size_and_dtype(size, dtype):
    name = {"u1": "8U", "u2": "16U", "i2": "16S", "i4": "32S", "f4": "32F", "f8": "64F"}[dtype]
    rig, noise = Rig(Pairer(), open_camera_setup("aligned"), True), np.random.default_rng(0)
    for second in range(1, 5):
        thermal = noise.integers(1, 250, (48, 64)).astype(dtype)
        thermal[: 15 * second - 15] = np.nan if dtype[0] == "f" else 0
        rig.receive_image(
            "rgb", create_raw_message(noise.integers(0, 255, size, "u1"), stamp=second), second
        )
        rig.receive_image("thermal", create_raw_message(thermal, f"{name}C1", stamp=second), second)
        rig.sample_latest_pair()


def load_real_scene(directory, size=(320, 240)):
    pairs = (
        read_cameras(*files)
        for files in pair_directories(directory / "rgb", directory / "thermal").values()
    )
    frames = [[cv2.resize(i, size, interpolation=cv2.INTER_AREA) for i in pair] for pair in pairs]
    return lambda index: frames[index % len(frames)]


def test_swapped_grey_cameras_are_swapped_back(shared):
    cameras = Cameras(load_real_scene(shared / "data/mfnet_subset/val"))
    assert cameras.collect_modes(4, lambda r, t: (r[:, :, 1], t)) == {"fused"}
    last = cameras.play_frames(2, lambda r, t: (t, r[:, :, 1]))[-1]
    assert "swapped" in cameras.problem_text
    np.testing.assert_array_equal(last.thermal.image, cameras._scene(60)[1])
    np.testing.assert_array_equal(last.rgb.image[:, :, 1], cameras._scene(60)[0][:, :, 1])


@pytest.mark.parametrize("directory", ["mfnet_subset/val", "roadscene/val"])
def test_consistent_real_pairs_stay_fused(directory, shared):
    assert Cameras(load_real_scene(shared / "data" / directory)).collect_modes(12) == {"fused"}


def test_bag_commands_use_consistency_monitor(tmp_path, capfd):
    records = [
        (topic, time, image[:, ::-1] if topic == THERMAL and index >= 70 else image)
        for index, (topic, time, image, *_) in enumerate(generate_records(60, rate=5))
    ]
    bag = write_bag(tmp_path / "drive", records)
    for command, out in (
        (["segment", *FAST_OPTIONS, "--outputs=labels"], "out"),
        (["extract", "--all"], "data"),
    ):
        assert run_command([*map(str, ["bag", *command, bag, "--out", tmp_path / out])]) == 0
        assert "mirrored left to right" in capfd.readouterr().err
    first, *_, last = (m.status[0] for m in read_bag(tmp_path / "out")["/spidermesh/status"])
    assert [(s.message, s.level) for s in (first, last)] == [("fused", 0), ("fused", 1)]
    numbers = [int(path.stem[-6:]) for path in (tmp_path / "data").glob("*/rgb/*")]
    assert 15 <= len(numbers) == max(numbers) + 1 <= 35


@pytest.fixture
def body(tmp_path):
    """A body mask of the lowest third, at twice the frame size."""
    mask = np.zeros((192, 256, 3), np.uint8)
    mask[128:] = 255
    write_image(tmp_path / "body.png", mask)
    return tmp_path / "body.png"


def test_body_mask_gives_label_255_and_ignores_body_heat(body, segmenter):
    masked = Segmenter(segmenter.spec, segmenter.backend, open_camera_setup(None, body_mask=body))
    rgb, thermal = render_street(0)
    counts = thermal.astype(np.uint16) * 9 + 20_000
    hot = counts.copy()
    hot[64:] += 3000
    result = masked(rgb, hot)
    np.testing.assert_array_equal(result.labels, masked(rgb, counts).labels)
    for alone in (result, masked(rgb, None), masked(None, hot)):
        assert (alone.labels[64:] == 255).all()
        assert alone.labels[:64].max() < 255
        assert not alone.confidence[64:].any()
    with pytest.raises(UserError, match="is 256x192 and RGB is 128x64"):
        masked(rgb[:64], None)


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("fragment", ["flat", "repeat"])
def test_body_mask_does_not_hide_flat_or_frozen_frames(fragment, is_calibrated, body, tmp_path):
    def corrupt(rgb, thermal):
        corrupted = (
            np.full(SMALL, 90, np.uint8) if fragment == "flat" else render_street(0)[1].copy()
        )
        corrupted[64:] = thermal[32:64]
        return rgb, corrupted[::-1] if is_calibrated else corrupted

    flip = write_registration(tmp_path / "r.yaml", [[1, 0, 0], [0, -1, 95], [0, 0, 1]])
    cameras = Cameras(registration=flip if is_calibrated else None, body_mask=body)
    assert cameras.play_frames(1.5, corrupt)[-1].mode == "rgb_only"
    assert fragment in cameras.problem_text


def test_black_robot_body_is_not_reported_as_obstruction(body):
    is_scene = np.arange(SMALL[0])[:, None] < 64
    cameras = Cameras(body_mask=body)
    cameras.play_frames(1, lambda r, t: (r * is_scene[:, :, None], t * is_scene))
    assert not cameras.problem_text


def test_extracted_frames_reproduce_live_labels_with_all_settings(body, cli, tmp_path):
    def add_border(image):
        inside = cv2.blur(np.pad(np.ones((44, 60)), 2), (2, 2))
        return ((60_000 - image) * inside).astype(np.uint16)

    records = generate_records(3, thermal_size=(48, 64))
    bag = write_bag(
        tmp_path / "b", [(c, t, i if c == RGB else add_border(i)) for c, t, i, *_ in records]
    )
    options = [
        "--registration=aligned",
        "--thermal-palette=black_hot",
        "--body-mask",
        body,
        *FAST_OPTIONS,
    ]
    cli("bag", "segment", bag, *options, "--outputs=labels", "--out", tmp_path / "out")
    cli("bag", "extract", bag, *options, "--all", "--out", tmp_path / "data")
    live = decode_raw(read_bag(tmp_path / "out")["/spidermesh/labels"][0])
    stored = (
        read_image(next(tmp_path.glob(f"data/*/{c}/*000000.png"))) for c in ("rgb", "thermal")
    )
    labels = Segmenter.load(device="cpu", input_size=SMALL, throughput=True)(*stored).labels
    np.testing.assert_array_equal(live[:64], labels[:64])


def test_empty_body_mask_is_rejected(tmp_path):
    write_image(tmp_path / "blank.png", np.zeros(SMALL, np.uint8))
    with pytest.raises(UserError, match="white on the robot"):
        open_camera_setup(None, body_mask=tmp_path / "blank.png")
