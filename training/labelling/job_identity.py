"""Identification of a resumable `teach` or `adapt` job across releases."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from spidermesh_ros.bags.files import is_storage_file
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import list_bundled_models
from spidermesh_ros.utils.files import compute_file_checksum, expand_user_path
from spidermesh_ros.utils.parallel import prefetch_map
from spidermesh_training.data.dataset import Dataset, Sample

JOB_FORMAT = 3
# From format 3, `checksums` identifies the inputs that these keys locate, so they may be moved.
_PATH_KEYS = frozenset(("sources", "folders", "registration", "body_mask", "classes"))
_STREET_WEIGHTS_SHA256 = "e616bcfce4b090392053863f97ffdfa191a8f0f59a5d552f2f284be4b9fb4b2e"
# Format 1 identified a bundled model by the checksum of its file or of its weights.
_FORMAT_1_CHECKSUMS = {
    "spidermesh-street": ("23fda230e41242f8", _STREET_WEIGHTS_SHA256),
    "spidermesh-lite-mfnet": ("4997184509f16280", _STREET_WEIGHTS_SHA256),
    "mmfanet-camvid": (
        "e2aade8869626a12",
        "df512ddc53df7c9bdee7b275723c55186f104d967fd096270fbeb41802acabfa",
    ),
}


def get_model_identity(path: Path, checksum: str) -> str:
    """Return the name of the bundled model at `path`, or `checksum` for any other file.

    A release may update a bundled model's weights, and a job that uses it must still resume.
    """
    is_bundled = path.resolve() in map(Path.resolve, list_bundled_models().values())
    return path.stem if is_bundled else checksum


def compute_bag_checksum(path: Path) -> str:
    """Return a checksum of the storage files of the bag at `path`."""
    location = path.parent if path.name == "metadata.yaml" else path
    files = sorted(filter(is_storage_file, location.iterdir())) if location.is_dir() else [path]
    return combine_checksums(map(compute_file_checksum, files))


def compute_sample_checksums(samples: list[Sample], dataset: Dataset | None) -> dict[str, str]:
    """Return a checksum of each sample's images, annotations and classes, by sample name."""
    checksum_file = cache(compute_file_checksum)  # all samples may share one annotation file
    classes = dataset.file.model_dump_json(exclude_defaults=True) if dataset else ""

    def compute_checksum(sample: Sample) -> tuple[str, str]:
        paths = sample.rgb, sample.thermal, sample.labels, sample.boxes
        parts = (checksum_file(path) if path else "" for path in paths)
        return sample.name, combine_checksums([classes, *parts])

    return dict(prefetch_map(compute_checksum, samples, threads=4))


def compute_option_checksums(**options: str | None) -> dict[str, str]:
    """Return the checksum of each option's file, or else its value, by option name."""
    checksums = {}
    for name, value in options.items():
        path = expand_user_path(value or "")
        path = path / "dataset.yaml" if value and path.is_dir() else path
        checksum = compute_file_checksum(path) if path.is_file() else value or ""
        checksums[f"--{name.replace('_', '-')}"] = checksum
    return checksums


def combine_checksums(checksums: Iterable[str]) -> str:
    """Return one checksum of `checksums`, which depends on their order."""
    return hashlib.sha256(" ".join(checksums).encode()).hexdigest()[:16]


def validate_stored_job(path: Path, job: dict[str, Any]) -> None:
    """Raise UserError unless the job file at `path` describes `job`, which holds JSON values.

    Each stored entry of `job["checksums"]` must be unchanged; new entries are allowed.
    """
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; choose another --out") from None
    if version not in range(1, JOB_FORMAT + 1):
        raise UserError(f"{path} has format {version}; it needs a newer spidermesh_ros")
    checksums = job.get("checksums", {})
    for name, checksum in stored.get("checksums", {}).items():
        if checksums.get(name) != checksum:
            raise UserError(
                f"{name} has changed or is missing since the job in {path.parent} started; "
                "choose another --out"
            )
    ignored = {"format", "checksums", *(_PATH_KEYS if version >= 3 else ())}
    if not _are_equivalent(stored, job, ignored):
        raise UserError(f"{path} was written for other frames or options; choose another --out")


def _are_equivalent(stored: Any, current: Any, ignored: set[str]) -> bool:
    if isinstance(stored, dict) and isinstance(current, dict):
        keys = stored.keys() - ignored
        return keys == current.keys() - ignored and all(
            _are_equivalent(stored[key], current[key], ignored) for key in keys
        )
    return stored == current or stored in _FORMAT_1_CHECKSUMS.get(str(current), ())
