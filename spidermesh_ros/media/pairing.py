"""Pairing of RGB and thermal image files by frame name or by the timestamp in the name."""

import logging
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from spidermesh_ros.errors import UserError

_LOGGER = logging.getLogger(__name__)
Files = Mapping[str, Path]  # by stem
MAX_TIME_DIFFERENCE = 0.12  # seconds; one period of a 9 Hz thermal camera
THERMAL_WORDS = frozenset(("thermal", "infrared", "ir", "irx", "lwir", "tir", "th", "t"))
# Unix time from 2001 to 2039, in seconds with a fraction, or in milli- to nanoseconds.
_UNIX_TIME = re.compile(r"(?<!\d)(1\d{9}|2[01]\d{8})(?:([._-]?)(\d{1,10}))?(?!\d)")
_DATE_TIME = re.compile(
    r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d{1,9}))?(?!\d)"
)
# DJI's cameras share the sequence number after the time, which may differ by a second.
_DJI_TIME = re.compile(r"^dji_\d{14}(?=_\d{4})")


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words and numbers without leading zeros. `cam0` is one word."""
    words = re.findall(r"cam(?:era)?\d(?!\d)|[^\W\d_]+|\d+", _DJI_TIME.sub("dji", name.lower()))
    return [word.lstrip("0") or "0" for word in words]


def match_names(reference: Collection[str], files: Files) -> dict[str, Path]:
    """Return `files` under the matching names of `reference`; any other file keeps its name.

    Names match if they are equal apart from case, separators, zero padding, and words that all
    names of one side have, such as `rgb_0001` and `1-ir`.
    """
    if not (reference and files) or any(name in files for name in reference):
        return dict(files)
    sides = [{name: split_words(name) for name in names} for names in (reference, files)]
    common = [set.intersection(*map(set, side.values())) for side in sides]
    markers = {word for word in common[0] ^ common[1] if not word.isdigit()}
    targets, sources = (
        {tuple(word for word in words if word not in markers): name for name, words in side.items()}
        for side in sides
    )
    if len(targets) < len(reference) or len(sources) < len(files) or () in targets:
        return dict(files)
    return {targets.get(key, name): files[name] for key, name in sources.items()}


def match_cameras(
    rgb: Files, thermal: Files, thermal_offset: float = 0
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the RGB and the thermal files, with each thermal file under its RGB partner's name.

    Files pair by `match_names`. If that leaves any unpaired and all names are timestamps, each RGB
    file pairs with the nearest thermal file within `MAX_TIME_DIFFERENCE`, or is omitted with a
    warning.

    Args:
        rgb: The RGB files.
        thermal: The thermal files.
        thermal_offset: Seconds to add to the thermal timestamps.

    Raises:
        UserError: The names are timestamps, and no two are within `MAX_TIME_DIFFERENCE`.
    """
    by_name = match_names(rgb, thermal)
    if not (rgb and thermal) or (by_name.keys() == rgb.keys() and not thermal_offset):
        return dict(rgb), by_name
    rgb_times, thermal_times = _parse_timestamps(rgb), _parse_timestamps(thermal)
    if not (rgb_times and thermal_times):
        return dict(rgb), by_name
    timeline = sorted((time + thermal_offset, name) for name, time in thermal_times.items())
    partners = {}
    for name, time in rgb_times.items():
        index = bisect_left(timeline, (time, ""))
        neighbours = timeline[max(0, index - 1) : index + 1]
        difference, partner = min((abs(other - time), stem) for other, stem in neighbours)
        if difference <= MAX_TIME_DIFFERENCE:
            partners[name] = thermal[partner]
    directory = next(iter(rgb.values())).parent
    cause = f"no partner within {MAX_TIME_DIFFERENCE} s"
    if not partners:
        difference = min(rgb_times.values()) - timeline[0][0]
        raise UserError(
            f"the images in {directory} have {cause}; they start {difference:+.3f} s from the "
            "thermal images"
        )
    if unpaired_count := len(rgb) - len(partners):
        _LOGGER.warning(f"{unpaired_count} of the {len(rgb)} images in {directory} have {cause}")
    return {name: rgb[name] for name in partners}, partners


def separate_cameras(files: Files) -> tuple[Files, Files]:
    """Split one directory's `files` into RGB and thermal by a word such as `ir` or DJI's `T`.

    If the names do not distinguish two cameras, both results are `files`.
    """
    thermal = {name: path for name, path in files.items() if THERMAL_WORDS & {*split_words(name)}}
    rgb = {name: path for name, path in files.items() if name not in thermal}
    return (rgb, thermal) if rgb and thermal else (files, files)


def _parse_timestamps(names: Collection[str]) -> dict[str, float]:
    """Return each name's time in seconds, or nothing unless all names have distinct times."""
    for parse_time in (_parse_date_time, _parse_unix_time):
        with suppress(ValueError):
            times = {name: parse_time(name) for name in names}
            if len(set(times.values())) == len(times):
                return times
    return {}


def _parse_date_time(name: str) -> float:
    if _DJI_TIME.match(name.lower()) or not (match := _DATE_TIME.search(name)):
        raise ValueError(name)
    year, month, day, hour, minute, second = map(int, match.groups()[:6])
    time = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    return time.timestamp() + _parse_fraction(match[7] or "", name)


def _parse_unix_time(name: str) -> float:
    if not (match := _UNIX_TIME.search(name)):
        raise ValueError(name)
    seconds, separator, digits = match.groups("")
    if separator == ".":
        return float(f"{seconds}.{digits}")
    return int(seconds) + _parse_fraction(digits, name)


def _parse_fraction(digits: str, name: str) -> float:
    """Convert milliseconds, microseconds or nanoseconds, which may lack zero padding."""
    if len(digits) in (7, 8):
        return int(digits) / 1e9
    if len(digits) not in (0, 3, 6, 9, 10):  # a sequence number
        raise ValueError(name)
    return float(f"0.{digits}")
