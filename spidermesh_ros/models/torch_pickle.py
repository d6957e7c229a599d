"""Reading of `torch.save` files without importing or calling anything that they name.

Training tools store configuration objects next to the weights, so `weights_only` rejects their
checkpoints. Here, such an object becomes an inert stub.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from spidermesh_ros.errors import UserError

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
}
_GLOBALS: dict[str, Any] = {
    **_STORAGE_DTYPES,
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "builtins.set": set,
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: (
        storage.as_strided(shape, strides, offset)
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}
# A call into one of these is not data, so the file is reported. No call is ever made.
_CODE_MODULES = ("os", "posix", "nt", "subprocess", "sys", "runpy", "importlib", "socket", "shutil")
_CODE_FUNCTIONS = ("eval", "exec", "compile", "open", "__import__")
StorageLoader = Callable[[str, torch.dtype, int], Tensor]  # from key, dtype and element count


class ObjectStub:
    """Replaces a pickled object or the result of a pickled call, and keeps its `attributes`."""

    attributes: dict[str, Any]

    def __new__(cls, *_: object, **__: object) -> "ObjectStub":
        stub = super().__new__(cls)
        stub.attributes = {}
        return stub

    def __setstate__(self, state: object) -> None:
        self.attributes = state if isinstance(state, dict) else {}

    def __setitem__(self, *_: object) -> None: ...

    def __call__(self, *_: object) -> "ObjectStub":
        return ObjectStub()

    def extend(self, *_: object) -> None:
        """Discard the elements of a list subclass."""


class _MappingStub(dict):
    """Replaces a class whose name ends in `Dict` or `dict`, and keeps its items."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], load_storage: StorageLoader) -> None:
        super().__init__(file, encoding="latin1")
        self._load_storage = load_storage

    def find_class(self, module: str, name: str) -> Any:
        if module in _CODE_MODULES or ("builtin" in module and name in _CODE_FUNCTIONS):
            raise UserError(f"holds pickled code ({module}.{name}), which is never run")
        stub = _MappingStub if name.lower().endswith("dict") else ObjectStub
        known = _GLOBALS.get(f"{module}.{name}")
        # Each lookup gets its own object, since a pickle can set attributes on what it looks up.
        if known is None:
            return type("Stub", (stub,), {})
        return (lambda *arguments: known(*arguments)) if callable(known) else known

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # before torch 1.6, a module's class with its source
            return persistent_id[1]
        _, dtype, key, _location, count, *_ = persistent_id
        return self._load_storage(
            key, dtype if isinstance(dtype, torch.dtype) else torch.uint8, count
        )


def read_torch_pickle(path: Path) -> Any:
    """Return the object in `path`, with tensors on the CPU and stubs for other classes.

    Raises:
        UserError: The pickle would call the operating system or evaluate code.
        Exception: The file is damaged.
    """
    if not zipfile.is_zipfile(path):
        return _read_legacy_file(path)
    with zipfile.ZipFile(path) as archive:
        name = min((name for name in archive.namelist() if name.endswith("/data.pkl")), key=len)

        @cache
        def load_storage(key: str, dtype: torch.dtype, count: int) -> Tensor:
            with archive.open(f"{name.removesuffix('.pkl')}/{key}") as file:
                return _read_elements(file, dtype, count)

        return _RestrictedUnpickler(io.BytesIO(archive.read(name)), load_storage).load()


def _read_legacy_file(path: Path) -> Any:
    """Read the format of torch before 1.6: five pickles, and then the bytes of each storage."""
    storages: dict[str, Tensor] = {}

    def allocate_storage(key: str, dtype: torch.dtype, count: int) -> Tensor:
        if count > path.stat().st_size:
            raise pickle.UnpicklingError("a storage is larger than the file")
        return storages.setdefault(key, torch.empty(count, dtype=dtype))

    with path.open("rb") as file:
        if _RestrictedUnpickler(file, allocate_storage).load() != _MAGIC:
            raise pickle.UnpicklingError("not a torch checkpoint")
        _version, _machine, stored, keys = (
            _RestrictedUnpickler(file, allocate_storage).load() for _ in range(4)
        )
        if set(keys) != storages.keys():
            raise pickle.UnpicklingError("a storage has no data")
        for key in keys:
            (count,) = struct.unpack("<Q", file.read(8))
            storages[key].copy_(_read_elements(file, storages[key].dtype, count))
    return stored


def _read_elements(file: IO[bytes], dtype: torch.dtype, count: int) -> Tensor:
    data = bytearray(file.read(count * dtype.itemsize))
    return (
        torch.frombuffer(data, dtype=dtype, count=count) if count else torch.empty(0, dtype=dtype)
    )
