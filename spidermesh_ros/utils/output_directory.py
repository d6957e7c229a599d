"""Safe replacement of command output: a command may overwrite only its own earlier output.

A hidden manifest next to the output stores a checksum of each file, so a file that was modified
afterwards counts as the user's. New output replaces all of the old output, and only once it is
complete.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.files import (
    PARTIAL_SUFFIX,
    annotate_write_errors,
    compute_file_checksum,
    lock_path,
    write_atomically,
)

Manifest = dict[str, list[str]]  # The accepted checksums for each relative path.


@contextmanager
def replace_outputs(
    directory: Path, command: str, names: Collection[str], inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a temporary directory whose contents replace the command's earlier output on success.

    Args:
        directory: The output directory.
        command: Identifies the manifest and the temporary directory.
        names: The top-level files or directories that the command may write.
        inputs: Paths that must not be replaced.

    Raises:
        UserError: If an input, an untracked file or a modified file would be replaced, or another
            process is writing the same output.
    """
    manifest_path = directory / f".{command}.spidermesh"
    old = _read_manifest(manifest_path)
    output_names = {*names, *(Path(name).parts[0] for name in old if name)}
    existing = [path for path in directory.glob("*") if path.name in output_names]
    _reject_inputs(existing, inputs)
    _reject_untracked_files(directory, _list_replaced_files(directory, existing, old), old)
    staging = directory / f"{PARTIAL_SUFFIX}{command}"
    with _open_staging_directory(staging), annotate_write_errors(directory):
        yield staging
        files = _walk_files(staging)
        new = {str(file.relative_to(staging)): [compute_file_checksum(file)] for file in files}
        # Check again, since a user may have saved a file here during a long run.
        existing = [path for path in directory.glob("*") if path.name in output_names]
        replaced = _list_replaced_files(directory, existing, old | new)
        _reject_untracked_files(directory, replaced, old)
        # Track both the old and the new files during the swap, in case it is interrupted.
        _write_manifest(manifest_path, {n: old.get(n, []) + new.get(n, []) for n in old | new})
        for file in replaced:
            file.unlink()
        for name in new:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).rename(directory / name)
        for path in existing:
            _remove_empty_directories(path)
        _write_manifest(manifest_path, new)


@contextmanager
def replace_output_file(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path that replaces the file `path`, as in `replace_outputs`."""
    with replace_outputs(path.parent, path.name, [path.name], inputs) as staging:
        yield staging / path.name


def reject_existing_paths(*paths: Path, hint: str = "choose another --out") -> None:
    """Raise a UserError that suggests `hint` if any of `paths` exists.

    This protects outputs that are never overwritten, because a robot may be using them or they may
    be recordings.
    """
    for path in paths:
        if os.path.lexists(path):
            raise UserError(f"{path} exists; {hint}")


def _reject_inputs(existing: list[Path], inputs: Iterable[Path]) -> None:
    for input_path in inputs:
        if any(input_path.resolve().is_relative_to(path.resolve()) for path in existing):
            raise UserError(
                f"the results would replace the input {input_path}; choose another --out"
            )


def _list_replaced_files(directory: Path, existing: list[Path], outputs: Manifest) -> list[Path]:
    """Return the files under `existing`, except hidden ones that are not among `outputs`.

    Those belong to other programs, such as a file manager.
    """
    return [
        file
        for path in existing
        for file in _walk_files(path)
        if str(file.relative_to(directory)) in outputs
        or not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]


def _reject_untracked_files(directory: Path, files: list[Path], manifest: Manifest) -> None:
    for file in files:
        checksums = manifest.get(str(file.relative_to(directory)))
        if not checksums or file.is_symlink() or compute_file_checksum(file) not in checksums:
            cause = (
                "has changed since it was written" if checksums else "is not this command's output"
            )
            raise UserError(f"{file} exists and {cause}; move it, or choose another --out")


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path` without following symlinks."""
    if path.is_symlink() or not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        yield from _walk_files(entry)


def _remove_empty_directories(path: Path) -> None:
    for directory, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            Path(directory).rmdir()


def _read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty one if it is missing or unreadable."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(path.read_bytes())["files"])
    return {}


def _write_manifest(path: Path, files: Manifest) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"format": 1, "files": files}))


@contextmanager
def _open_staging_directory(path: Path) -> Iterator[None]:
    """Create, lock and empty the temporary directory `path`, and remove it on exit.

    The path is the same in every run, so the next run removes what a killed one left.
    """
    is_new = not path.parent.exists()
    path.mkdir(parents=True, exist_ok=True)
    with lock_path(path, f"another process is writing the same output in {path.parent}"):
        try:
            for stale in path.iterdir():
                (shutil.rmtree if stale.is_dir() else Path.unlink)(stale)
            yield
        finally:
            shutil.rmtree(path, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    path.parent.rmdir()
