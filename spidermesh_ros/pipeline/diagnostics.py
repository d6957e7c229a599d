"""The mode of a camera rig and its problems, as `/diagnostics` and `~/status` report them."""

from collections.abc import Iterator

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion
from spidermesh_ros.sensors.frames import CAMERA_DISPLAY_NAMES, CAMERAS, Camera
from spidermesh_ros.sensors.rig import Rig

NO_INPUT = "no_input"
ERROR_DISPLAY_TIME = 3.0  # seconds for which a single error is reported, so that it can be read


def get_mode(rig: Rig, now: float) -> str:
    """Return "fused", "rgb_only", "thermal_only" or "no_input", at `now` on the rig's clock."""
    rgb, thermal = (rig.pairer.rate_estimators[camera].is_live(now) for camera in CAMERAS)
    if rgb and thermal and rig.uses_thermal and not rig.pairer.is_unpaired:
        return rig.get_mode(CAMERAS) or NO_INPUT
    if not rig.pairer.falls_back and rig.uses_thermal:
        return NO_INPUT
    if not (rgb or (thermal and rig.uses_thermal)):
        return NO_INPUT
    return rig.get_mode(["rgb" if rgb else "thermal"]) or NO_INPUT


def is_blind(rig: Rig, now: float) -> bool:
    """Return whether no live camera shows any scene content, at `now` on the rig's clock."""
    return all(map(rig.visibility_monitor.is_blank, _list_live_cameras(rig, now)))


def find_problems(rig: Rig, topics: dict[Camera, str], now: float) -> Iterator[Problem]:
    """Yield the problems of each camera, then of their consistency, then of their stamps.

    Args:
        rig: The cameras' state.
        topics: Each camera's topic, for the messages.
        now: The current time on the rig's clock, in seconds.
    """
    for camera in rig.cameras:
        yield from _find_camera_problems(rig, camera, topics[camera], now)
    yield from rig.visibility_monitor.find_problems(_list_live_cameras(rig, now))
    yield from (inconsistency.problem for inconsistency in rig.inconsistencies.values())
    if rig.uses_thermal and all(rate.is_live(now) for rate in rig.pairer.rate_estimators.values()):
        yield from _find_stamp_problems(rig, now)


def _find_camera_problems(rig: Rig, camera: Camera, topic: str, now: float) -> Iterator[Problem]:
    name, rate = CAMERA_DISPLAY_NAMES[camera], rig.input_rates[camera]
    if not rate.arrivals:
        message = f"no {name} frame has arrived on {topic}; start or remap that camera"
        yield Problem(ProblemCode.NO_FRAMES, message, source=camera)
    elif _has_recent_error(rig, camera, now):
        yield rig.last_errors[camera].problem
    elif not (rate.is_live(now) or rig.pairer.rate_estimators[camera].is_live(now)):
        message = f"{name} has been silent on {topic} for {now - rate.arrivals[-1]:.1f} s"
        yield Problem(ProblemCode.SILENT, message, source=camera)
    if len(nodes := rig.streams[camera].publishers) > 1:
        message = f"{len(nodes)} publishers share {topic}: {', '.join(nodes)}; give each its own"
        yield Problem(ProblemCode.MULTIPLE_PUBLISHERS, message, source=camera)


def _find_stamp_problems(rig: Rig, now: float) -> Iterator[Problem]:
    pairer = rig.pairer
    if (offset := pairer.measured_offset) is None:
        message = "a camera's stamps are all zero, so frames are paired by arrival"
        yield Problem(ProblemCode.ZERO_STAMPS, message)
        return
    residual = abs(offset - pairer.thermal_offset)
    suggestion = Suggestion("thermal_offset", f"{offset:.3f}")
    if pairer.is_unpaired and not pairer.cannot_match:
        return
    if residual <= (pairer.slop if pairer.is_unpaired else max(0.2, 2 * pairer.slop)):
        if pairer.is_unpaired and not any(_has_recent_error(rig, name, now) for name in CAMERAS):
            yield pairer.create_slop_problem()
    elif pairer.is_transport_delay(residual):
        late = CAMERA_DISPLAY_NAMES["thermal" if offset > pairer.thermal_offset else "rgb"]
        cause = f"{late} frames arrive {residual:.2f} s later than the other camera's"
        yield Problem(ProblemCode.STAMP_OFFSET, f"{cause}; reduce the CPU or network load")
    elif pairer.is_unpaired:
        message = f"RGB stamps are {offset:+.3f} s from thermal ones; to correct that, set"
        yield Problem(ProblemCode.STAMP_OFFSET, message, suggestion)
    else:
        # Frames do pair here, so only the user can tell transport delay from a clock offset.
        cause = f"frames that arrive together have stamps {offset:+.3f} s apart"
        yield Problem(ProblemCode.STAMP_OFFSET, f"{cause}; unless that is latency, set", suggestion)


def _list_live_cameras(rig: Rig, now: float) -> list[Camera]:
    return [camera for camera in rig.cameras if rig.pairer.rate_estimators[camera].is_live(now)]


def _has_recent_error(rig: Rig, camera: Camera, now: float) -> bool:
    return camera in rig.last_errors and now - rig.last_errors[camera].time < ERROR_DISPLAY_TIME
