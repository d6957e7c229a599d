"""Atomic writes, text decoding, checksums and locks."""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from spidermesh_ros.errors import UserError

PARTIAL_SUFFIX = ".partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is written and synced to disk.

    Missing parent directories are created. If the block raises, `path` is unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_SUFFIX, dir=path.parent) as directory:
        temporary_path = Path(directory) / path.name
        with annotate_write_errors(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError with `path` as its filename if it names no file or a temporary one.

    The error for a full disk has no filename, and a temporary path is meaningless to the user.
    """
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary directories that a killed process left in `directory`."""
    for path in directory.glob(f"{PARTIAL_SUFFIX}*"):
        shutil.rmtree(path)


def expand_user_path(text: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, do not raise for an unknown `~user`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of a UTF-8 file, without blank lines and `#` comments.

    A `#` that is followed by a digit begins a name, as in `#1 sign`, and not a comment.

    Raises:
        UserError: If the file is not UTF-8.
    """
    lines = (line.strip() for line in decode_text(path.read_bytes(), path).splitlines())
    return [line for line in lines if line and not re.match(r"#(?!\d)", line)]


def decode_text(data: bytes, source: object) -> str:
    """Decode UTF-8 `data` with an optional BOM, or raise a UserError that names `source`."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text; save it as UTF-8") from None


def compute_file_checksum(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 digest of the file `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            digest.update(block)
    return digest.hexdigest()[:16]


@contextmanager
def lock_path(path: Path, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock on the file or directory `path`, released even if the process dies.

    Raises:
        UserError: With `error_message`, if the lock is already held.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(error_message) from None
        yield
    finally:
        os.close(descriptor)
