"""Recognition of bag files by name, without importing a bag library."""

from pathlib import Path

ROS1_SUFFIX, SQLITE_SUFFIX, MCAP_SUFFIX = ".bag", ".db3", ".mcap"


def is_storage_file(path: Path) -> bool:
    """Return whether `path` names a non-hidden storage file, with or without a `.zstd` suffix."""
    name = path.name.lower().removesuffix(".zstd")
    return name.endswith((ROS1_SUFFIX, SQLITE_SUFFIX, MCAP_SUFFIX)) and not name.startswith(".")


def is_bag(path: Path) -> bool:
    """Return whether `path` is a storage file, a directory that holds one, or a metadata.yaml."""
    files = path.iterdir() if path.is_dir() else [path]
    return path.name == "metadata.yaml" or any(map(is_storage_file, files))
