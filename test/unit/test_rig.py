"""The camera rig: from messages to pairs, modes and diagnostic problems."""

from functools import partial
from itertools import groupby

import cv2
import numpy as np
import pytest

from devtools.samples import SMALL, create_raw_message, render_blank_wall, render_frame
from spidermesh_ros.errors import ProblemCode
from spidermesh_ros.media.images import read_image
from spidermesh_ros.media.pixels import convert_to_thermal
from spidermesh_ros.pipeline.diagnostics import find_problems, get_mode, is_blind
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.monitoring.health import FrameStats
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer

RATE = 30


def render_rgb(n):
    return render_frame(n % 12, SMALL).rgb


def render_thermal(n):
    return render_frame(n % 12, SMALL).thermal


class SimulatedRig:
    def __init__(self, registration=None, uses_thermal=True):
        self.rig = Rig(Pairer(), open_camera_setup(registration), uses_thermal)
        self.frame_index = 0
        self.reported_codes = set()

    def play_frames(
        self, seconds, rgb=render_rgb, thermal=render_thermal, offset=0.0, stamped=True
    ):
        pairs = []
        for _ in range(round(seconds * RATE)):
            self.frame_index += 1
            for camera, source, shift in (("rgb", rgb, 0), ("thermal", thermal, offset)):
                if source:
                    message = create_raw_message(
                        source(self.frame_index), stamp=(5000 + self.now + shift) * stamped
                    )
                    pairs += self.rig.receive_image(camera, message, self.now)
                    self.rig.sample_latest_pair()
                    self.reported_codes |= {problem.code for problem in self.problems}
        self.pair_count = len(pairs)
        return [mode for mode, _ in groupby(pair.mode for pair in pairs)]

    @property
    def now(self):
        return self.frame_index / RATE

    @property
    def problems(self):
        return list(find_problems(self.rig, {"rgb": "/a", "thermal": "/b"}, self.now))

    @property
    def problem_text(self):
        return " ".join(problem.format_text() for problem in self.problems)


def render_shutter(n):
    return np.random.default_rng(n).normal(8000, 5, SMALL).astype(np.uint16)


@pytest.mark.parametrize(
    ("source", "fragment"),
    [
        (None, "silent"),
        (lambda n: render_thermal(0), "repeat"),
        (lambda n: np.full(SMALL, 90, np.uint8), "flat"),
        (render_shutter, "flat"),
        (lambda n: cv2.applyColorMap(render_thermal(n), cv2.COLORMAP_JET), "false colour"),
        (lambda n: render_thermal(n)[::2, ::2], "registration:=aligned"),
    ],
)
def test_thermal_errors_give_rgb_only_output_and_fusion_resumes(source, fragment):
    cameras = SimulatedRig()
    assert cameras.play_frames(1) == ["fused"]
    assert not cameras.problem_text
    assert cameras.play_frames(2, thermal=source)[-1] == "rgb_only"
    assert cameras.pair_count >= 2 * RATE - 11
    assert fragment in cameras.problem_text
    assert get_mode(cameras.rig, cameras.now) == "rgb_only"
    assert cameras.play_frames(4)[-1] == "fused"
    assert not cameras.problem_text


@pytest.mark.parametrize("source", [None, lambda n: render_rgb(0), lambda n: render_rgb(0) * 0])
def test_rgb_errors_give_thermal_only_output(source):
    cameras = SimulatedRig()
    cameras.play_frames(1)
    assert cameras.play_frames(2, rgb=source)[-1] == "thermal_only"
    assert cameras.pair_count >= 2 * RATE - 11
    assert cameras.rig.geometry == (SMALL, "camera")
    assert cameras.play_frames(1)[-1] == "fused"


def test_slow_sensor_that_repeats_frames_is_not_frozen():
    assert SimulatedRig().play_frames(3, thermal=lambda n: render_thermal(n * 9 // RATE)) == [
        "fused"
    ]


def render_noise_free_thermal(n):
    return render_frame(0, SMALL).labels * 20


def render_textured_rgb(n):
    """A noise-free rendering: a plain sky above a static texture."""
    rgb = render_rgb(0).copy()
    rgb[:20] = 120, 165, 225
    return rgb


def add_noise(image, seed):
    return cv2.add(image, np.random.default_rng(seed).integers(0, 4, image.shape, np.uint8))


@pytest.mark.parametrize(
    ("rgb", "thermal", "mode"),
    [
        (render_textured_rgb, None, "rgb_only"),
        (render_textured_rgb, lambda n: render_thermal(0), "fused"),
        (lambda n: render_rgb(0), render_noise_free_thermal, "fused"),
        (lambda n: add_noise(render_rgb(0), n), render_noise_free_thermal, "fused"),
    ],
)
def test_static_simulator_is_not_frozen(rgb, thermal, mode):
    cameras = SimulatedRig(uses_thermal=bool(thermal))
    cameras.rig.watch_mode = "none"
    cameras.play_frames(0.5, thermal=thermal and render_thermal)
    assert cameras.play_frames(6, rgb, thermal) == [mode]
    assert cameras.pair_count == 6 * RATE


@pytest.mark.parametrize("uses_thermal", [False, True])
@pytest.mark.parametrize(
    ("live_seconds", "loop_length", "seconds"), [(1, 1, 1.1), (0, 1, 5.1), (1, 4, 5.2)]
)
def test_repeated_noisy_frames_stop_output(live_seconds, loop_length, seconds, uses_thermal):
    cameras = SimulatedRig(uses_thermal=uses_thermal)
    cameras.play_frames(live_seconds)
    frozen = lambda n: render_rgb(n % loop_length), lambda n: render_thermal(n % loop_length)
    cameras.play_frames(seconds, *frozen)
    assert cameras.play_frames(0.5, *frozen) == []
    assert get_mode(cameras.rig, cameras.now) == "no_input"
    assert [p.key for p in cameras.problems] == [f"{c}_frozen" for c in cameras.rig.cameras]
    assert cameras.play_frames(1)[-1] == ("fused" if uses_thermal else "rgb_only")


def test_last_live_camera_is_frozen_unless_it_is_slow_or_freeze_timeout_is_zero():
    cameras = SimulatedRig()
    cameras.play_frames(2, None, lambda n: render_thermal(n * 9 // RATE))
    assert ProblemCode.FROZEN not in cameras.reported_codes
    cameras.play_frames(1.5, None, lambda n: render_thermal(0))
    assert get_mode(cameras.rig, cameras.now) == "no_input"
    cameras.rig.freeze_timeout = 0
    assert cameras.play_frames(1, None, lambda n: render_thermal(0)) == ["thermal_only"]


@pytest.mark.parametrize(
    ("blank", "mode"),
    [(["rgb"], "thermal_only"), (["thermal"], "rgb_only"), (["rgb", "thermal"], "fused")],
)
def test_camera_that_faces_wall_is_named_and_excluded_if_other_has_content(blank, mode):
    rgb, thermal = (image[::5, ::5] for image in render_blank_wall((220, 220, 215)))
    walls = {"rgb": partial(add_noise, rgb), "thermal": partial(add_noise, thermal)}
    cameras = SimulatedRig()
    cameras.play_frames(1)
    assert cameras.play_frames(1, **{camera: walls[camera] for camera in blank})[-1] == mode
    assert [p.key for p in cameras.problems] == [f"{camera}_obscured" for camera in blank]
    assert is_blind(cameras.rig, cameras.now) == (len(blank) == 2)
    assert (cameras.play_frames(0.3)[-1], cameras.problems) == ("fused", [])


@pytest.mark.parametrize("uses_thermal", [False, True])
def test_partial_cover_is_reported_only_if_no_camera_sees_ground(uses_thermal):
    cameras = SimulatedRig(uses_thermal=uses_thermal)
    cameras.play_frames(1, lambda n: render_rgb(n) * (np.arange(SMALL[1]) >= 64)[:, None])
    assert ("% of its lower half" in cameras.problem_text) != uses_thermal


@pytest.mark.parametrize(("stamp_jitter", "delay_jitter"), [(0.002, 0), (0, 0.8)])
@pytest.mark.parametrize("late_camera", ["rgb", "thermal"])
def test_delay_under_overload_suggests_no_thermal_offset(late_camera, stamp_jitter, delay_jitter):
    cameras, random = SimulatedRig(), np.random.default_rng(0)
    stamps = 10 + np.arange(80) / 10 + random.uniform(0, stamp_jitter, 80)
    delays = 1.14 + delay_jitter * (np.arange(80) % 10) / 10
    late_arrivals = np.maximum.accumulate(stamps + delays)
    events = [
        (arrival, camera, index)
        for camera in ("rgb", "thermal")
        for index, arrival in enumerate(late_arrivals if camera == late_camera else stamps)
        if arrival < stamps[-1]
    ]
    for arrival, camera, index in sorted(events):
        image = render_rgb(index) if camera == "rgb" else render_thermal(index)
        cameras.rig.receive_image(camera, create_raw_message(image, stamp=stamps[index]), arrival)
    (problem,) = find_problems(cameras.rig, {"rgb": "/a", "thermal": "/b"}, arrival)
    assert problem.suggestion is None
    assert problem.message.lower().startswith(f"{late_camera} frames arrive 1.")


def test_late_first_frame_does_not_freeze_other_static_camera():
    cameras = SimulatedRig()
    cameras.play_frames(1, None, lambda n: render_thermal(0))
    assert (
        cameras.play_frames(2, lambda n: render_rgb(0), lambda n: render_thermal(0))[-1] == "fused"
    )


def test_no_output_with_one_silent_and_one_frozen_camera():
    cameras = SimulatedRig()
    cameras.play_frames(2, thermal=lambda n: render_thermal(0))
    assert cameras.play_frames(2, rgb=None, thermal=lambda n: render_thermal(0)) == []
    assert get_mode(cameras.rig, cameras.now) == "no_input"


@pytest.mark.parametrize("offset", [0.4, -0.4, 3600])
def test_stamp_offset_problem_suggests_correction(offset):
    cameras = SimulatedRig()
    cameras.play_frames(3, offset=offset)
    assert f"thermal_offset:={-offset:.3f}" in cameras.problem_text
    cameras.rig.pairer.thermal_offset = -offset
    assert cameras.play_frames(2, offset=offset)[-1] == "fused"
    assert not cameras.problem_text


@pytest.mark.parametrize("lag", [0, 0.01])
def test_interrupted_camera_causes_no_stamp_problem(lag):
    cameras = SimulatedRig()
    cameras.rig.pairer.rate_estimators["rgb"].fixed_timeout = 0.1
    for lost in ({}, {"thermal": None}, {}, {"rgb": None}, {}):
        cameras.play_frames(1, offset=lag, **lost)
    assert not cameras.reported_codes & {ProblemCode.SLOP, ProblemCode.STAMP_OFFSET}


def test_zero_stamps_are_reported():
    cameras = SimulatedRig()
    assert cameras.play_frames(1, stamped=False) == ["fused"]
    assert "paired by arrival" in cameras.problem_text


def test_undecodable_frame_is_counted_and_next_is_emitted():
    cameras = SimulatedRig()
    cameras.play_frames(1)
    broken = create_raw_message(render_rgb(0), "h264")
    assert cameras.rig.receive_image("rgb", broken, cameras.now) == []
    assert cameras.play_frames(1 / RATE) == ["fused"]
    assert cameras.rig.drops == {"rgb_broken": 1}
    assert "h264" in cameras.problem_text


def test_different_sizes_fuse_only_when_declared_aligned():
    def render_half_size(n):
        return render_thermal(n)[::2, ::2]

    assert SimulatedRig("aligned").play_frames(1, thermal=render_half_size) == ["fused"]
    cameras = SimulatedRig()
    cameras.play_frames(0.1, rgb=None, thermal=render_half_size)
    assert cameras.play_frames(1, thermal=render_half_size) == ["rgb_only"]
    assert cameras.play_frames(1, rgb=None, thermal=render_half_size) == ["thermal_only"]


def test_rgb_only_model_does_not_wait_for_thermal():
    cameras = SimulatedRig(uses_thermal=False)
    assert cameras.play_frames(1, thermal=None) == ["rgb_only"]
    assert cameras.pair_count == RATE
    assert not cameras.problem_text


def test_no_real_frame_is_flat_or_rendered(shared):
    patterns = ("mfnet_subset/*/[rt]*/*", "msrs/val/[rt]*/*", "roadscene/*/[rt]*/*", "thermal16/*")
    patterns += ("unlabelled/*/*", "m3fd/val/[rt]*/*", "camel/train/thermal/*", "clips/*/*/*")
    paths = [path for pattern in patterns for path in (shared / "data").glob(pattern)]
    assert len(paths) > 800
    for path in paths:
        image = read_image(path)
        stats = FrameStats(convert_to_thermal(image) if path.parent.name == "thermal" else image)
        assert not (stats.is_flat or stats.is_rendered), path
