"""Pairing of RGB and thermal frames, and the fallback to a single camera."""

import weakref
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spidermesh_ros.sensors.frames import CameraFrame
from spidermesh_ros.sensors.synchronization import Pairer


def generate_stream(camera, rate, start, end, offset=100.0, delay=0.0, jitter=0.0):
    """Return (arrival, camera, stamp) for each frame."""
    times = np.arange(start, end - 1e-9, 1 / rate)
    jitters = np.random.default_rng(len(camera)).uniform(0, jitter, len(times))
    return [
        (t + delay + extra, camera, t + offset) for t, extra in zip(times, jitters, strict=True)
    ]


def pair_streams(*streams, pairer=None):
    pairer = pairer or Pairer()
    events = sorted((event for events in streams for event in events), key=lambda e: e[0])
    return [
        p
        for arrival, camera, stamp in events
        for p in pairer.add_frame(camera, CameraFrame(None, stamp, arrival))
    ]


def list_mode_runs(pairs):
    return [mode for mode, _ in groupby(pair.mode for pair in pairs)]


@pytest.mark.parametrize("rate", [8.7, 30, 60])
@pytest.mark.parametrize("phase", [0, 0.007, 0.016])
@pytest.mark.parametrize("delay", [0, 0.09, -0.06])
def test_different_rates_pair_with_nearest_frame(rate, phase, delay):
    thermal = generate_stream("thermal", rate, phase, 10, delay=delay, jitter=0.004)
    pairs = pair_streams(generate_stream("rgb", 30, 0, 10, jitter=0.004), thermal)
    assert list_mode_runs(pairs) == ["fused"]
    assert len(pairs) >= min(rate, 30) * 10 - 3
    stamps = [pair.rgb.stamp for pair in pairs]
    assert stamps == sorted(set(stamps))
    gaps = [abs(pair.rgb.stamp - pair.thermal.stamp) for pair in pairs[2:]]
    assert max(gaps) <= 0.5 / max(rate, 30) + 1e-6


def test_lost_frame_does_not_shift_later_pairs():
    rgb = generate_stream("rgb", 30, 0, 2)
    del rgb[20]
    pairs = pair_streams(rgb, generate_stream("thermal", 30, 0, 2, delay=0.005))
    assert len(pairs) == 59
    assert all(pair.rgb.stamp == pair.thermal.stamp for pair in pairs)


@pytest.mark.parametrize("length", [0.5, 3])
@pytest.mark.parametrize("first_stamp", [0, 100])
def test_looping_bag_gives_same_pair_count_on_every_pass(length, first_stamp):
    passes = [
        generate_stream(camera, 30, n * length, (n + 1) * length, offset=first_stamp - n * length)
        for n in range(3)
        for camera in ("rgb", "thermal")
    ]
    pairs = pair_streams(*passes)
    assert list_mode_runs(pairs) == ["fused"]
    assert len(pairs) == 3 * round(30 * length)


@pytest.mark.parametrize("cameras", [["rgb"], ["rgb", "thermal"]])
def test_single_out_of_order_stamp_is_dropped(cameras):
    streams = {camera: generate_stream(camera, 30, 0, 2) for camera in ("rgb", "thermal")}
    for camera in cameras:
        streams[camera][30] = (streams[camera][30][0], camera, 50.0)
    stamps = [pair.reference_frame.stamp for pair in pair_streams(*streams.values())]
    assert len(stamps) == 59
    assert stamps == sorted(stamps)


def test_offset_is_measured_and_thermal_offset_corrects_it():
    streams = generate_stream("rgb", 30, 0, 3), generate_stream("thermal", 9, 0, 3, offset=3700)
    pairer = Pairer()
    assert list_mode_runs(pair_streams(*streams, pairer=pairer)) == ["rgb_only"]
    assert pairer.measured_offset == pytest.approx(-3600)
    assert list_mode_runs(pair_streams(*streams, pairer=Pairer(thermal_offset=-3600))) == ["fused"]


@pytest.mark.parametrize("unstamped", [["thermal"], ["rgb", "thermal"]])
def test_zero_stamps_are_paired_by_arrival(unstamped):
    events = generate_stream("rgb", 30, 0, 2) + generate_stream("thermal", 30, 0, 2, delay=0.004)
    pairs = pair_streams(
        [(arrival, camera, 0 if camera in unstamped else s) for arrival, camera, s in events]
    )
    assert len(pairs) == 60
    assert all(p.thermal.arrival - p.rgb.arrival == pytest.approx(0.004) for p in pairs)


@pytest.mark.parametrize("delay", [0.01, -0.01, -0.08])
@pytest.mark.parametrize(("lost", "alive"), [("rgb", "thermal"), ("thermal", "rgb")])
def test_output_continues_through_a_gap_and_fusion_resumes(lost, alive, delay):
    pairs = pair_streams(
        generate_stream(alive, 30, 0, 6),
        generate_stream(lost, 30, 0, 2),
        generate_stream(lost, 30, 4, 6, delay=delay),
    )
    assert list_mode_runs(pairs) == ["fused", f"{alive}_only", "fused"]
    stamps = [pair.reference_frame.stamp for pair in pairs]
    assert 0 < min(np.diff(stamps)) <= max(np.diff(stamps)) < 0.38


@pytest.mark.parametrize("timeout", [0, 0.2])
@pytest.mark.parametrize("rate", [1, 30])
@pytest.mark.parametrize("alive", ["rgb", "thermal"])
def test_camera_that_never_starts_falls_back_to_other(alive, rate, timeout):
    pairs = pair_streams(generate_stream(alive, rate, 0, 5), pairer=Pairer(timeout=timeout))
    assert list_mode_runs(pairs) == [f"{alive}_only"]
    assert len(pairs) >= 4 * rate


def test_timeout_of_slow_camera_is_four_periods():
    pairs = pair_streams(generate_stream("rgb", 30, 0, 9), generate_stream("thermal", 2, 0, 5))
    steady_state = [pair for pair in pairs if pair.reference_frame.arrival > 1]
    assert list_mode_runs(steady_state) == ["fused", "rgb_only"]
    first_alone = next(pair for pair in steady_state if pair.mode == "rgb_only")
    assert first_alone.reference_frame.arrival == pytest.approx(4.5 + 2, abs=0.1)


def test_pause_of_both_cameras_marks_neither_as_lost():
    both = [
        generate_stream(c, r, s, s + 2) for c, r in (("rgb", 30), ("thermal", 8.7)) for s in (0, 10)
    ]
    assert list_mode_runs(pair_streams(*both)) == ["fused"]


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["rgb", "thermal"]),
            st.floats(0, 0.5),
            st.floats(-0.1, 0.1) | st.sampled_from([0, 3600, -5]),
        ),
        max_size=120,
    )
)
def test_any_arrival_order_emits_each_frame_at_most_once_and_within_slop(events):
    pairer, now, emitted = Pairer(), 0.0, []
    for camera, pause, skew in events:
        now += pause
        for pair in pairer.add_frame(camera, CameraFrame(None, 10 + now + skew, now)):
            emitted += pair.frames
            if pair.mode == "fused":
                assert abs(pair.rgb.stamp - pair.thermal.stamp) <= pairer.slop
    assert len(emitted) == len(set(emitted))


def test_images_of_single_frames_are_released():
    pairer, images = Pairer(), []
    for index in range(40):
        image = np.zeros((4, 4), np.uint8)
        images.append(weakref.ref(image))
        emitted = len(pairer.add_frame("rgb", CameraFrame(image, 1 + index / 30, index / 30)))
    del image
    assert emitted == 1
    assert not any(reference() is not None for reference in images)
