"""A disk cache of converted models, so that later starts neither import torch nor build engines."""

import ast
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.factories import compute_factory_checksum
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.utils.files import compute_file_checksum, expand_user_path
from spidermesh_ros.utils.processes import call_in_subprocess

Model = TypeVar("Model")

_MAX_ENTRIES = 24  # per runtime
_PACKAGE = Path(__file__).parents[2]
_GRAPH_SOURCES = ("models/*.py", "inference/optimization/*.py")
_UNRELATED_SOURCES = ("checkpoint_import.py", "checkpoints.py", "torch_pickle.py")
# torch.export patches torch for the whole process, and each conversion takes about 1 GB.
_CONVERSION_LOCK = threading.Lock()


def load_or_convert_model(
    runtime: str,
    description: str,
    convert: Callable[[Path], object],
    load: Callable[[Path], Model],
    in_subprocess: bool,
) -> Model:
    """Load a cached model, converting it first if it is absent or damaged.

    Args:
        runtime: The subdirectory of the cache.
        description: Every property of the model that the conversion depends on.
        convert: Writes the model's files into the given directory.
        load: Reads them from the given directory. A RuntimeError invalidates the entry.
        in_subprocess: Whether to call `convert`, which must then be picklable, in a subprocess.

    Raises:
        OSError: The model cannot be written to a temporary directory.
    """
    root = expand_user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "spidermesh"
    entry = root / runtime / hashlib.sha256(description.encode()).hexdigest()[:32]
    with suppress(OSError, RuntimeError):
        return load(_validate_entry(entry))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with _CONVERSION_LOCK:
            if in_subprocess:
                call_in_subprocess(partial(convert, directory))
            else:
                convert(directory)
        # A read-only or full disk only costs time, as does another process that replaces the entry.
        with suppress(OSError, RuntimeError):
            _store_entry(directory, entry)
            return load(entry)
        return load(directory)


def describe_graph(file: ModelFile, spec: ModelSpec, head: str, converters: Iterable[str]) -> str:
    """Return a description of the deployed graph of `file`, for `load_or_convert_model`.

    It covers the weights, `spec`, `head`, and the code of `list_graph_sources(converters)`.
    """
    fields = spec.model_dump_json(
        include={"architecture", "options", "input_size", "normalization"}
    )
    code = " ".join(map(compute_code_checksum, list_graph_sources(converters)))
    if spec.is_custom:
        code += compute_factory_checksum(spec.architecture)
    return f"{file.weights_sha256} {fields} {len(spec.classes)} {spec.heads} {head} {code}"


def list_graph_sources(converters: Iterable[str]) -> list[Path]:
    """Return the modules that define the graph, and the files named `converters` in `backends`."""
    paths = [path for pattern in _GRAPH_SOURCES for path in sorted(_PACKAGE.glob(pattern))]
    related_paths = [path for path in paths if path.name not in _UNRELATED_SOURCES]
    return [*related_paths, *map(Path(__file__).with_name, converters)]


@cache
def compute_code_checksum(path: Path) -> str:
    """Return a checksum of a module that ignores its comments, docstrings and formatting."""
    tree = ast.parse(path.read_bytes())
    scopes: list[ast.Module | ast.ClassDef | ast.FunctionDef] = [tree]
    for scope in scopes:
        if ast.get_docstring(scope, clean=False) is not None:
            del scope.body[0]
        scopes += [node for node in scope.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def validate_weights_unchanged(file: ModelFile) -> None:
    """Raise UserError if the file of `file` has been deleted or replaced since it was opened."""
    if ModelFile.open(file.path).weights_sha256 != file.weights_sha256:
        raise UserError(f"{file.path} has changed since it was opened")


def _validate_entry(entry: Path) -> Path:
    # The runtimes do not detect corrupted weights.
    if (entry / "checksum").read_bytes() != _compute_entry_checksum(entry):
        raise RuntimeError(f"{entry} does not match its checksum")
    with suppress(OSError):
        os.utime(entry)
    return entry


def _compute_entry_checksum(entry: Path) -> bytes:
    paths = sorted(path for path in entry.iterdir() if path.name != "checksum")
    return " ".join(map(compute_file_checksum, paths)).encode()


def _store_entry(directory: Path, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as temporary_directory:
        partial_entry = Path(temporary_directory) / "entry"
        partial_entry.mkdir()
        for path in directory.iterdir():
            shutil.copyfile(path, partial_entry / path.name)
        (partial_entry / "checksum").write_bytes(_compute_entry_checksum(directory))
        # A vehicle can lose power at any time, so sync the files before the atomic rename.
        for path in partial_entry.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        shutil.rmtree(entry, ignore_errors=True)
        partial_entry.rename(entry)
    for stale in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_MAX_ENTRIES]:
        shutil.rmtree(stale, ignore_errors=True)
