"""The factories of users' networks, and which of them may be imported. It does not import torch.

A model file stores its factory's name. That name is imported only if the user has named it too.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.utils.files import compute_file_checksum

ENTRY_POINT_GROUP = "spidermesh_ros.architectures"
ALLOWLIST_VARIABLE = "SPIDERMESH_ARCHITECTURES"


def list_installed_factories() -> dict[str, str]:
    """Return the `package.module:factory` of each installed entry point, by its name."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def allow_factory(name: str) -> None:
    """Allow this process and its subprocesses to import the factory `package.module:factory`."""
    if name not in (names := _list_allowed_factories()):
        os.environ[ALLOWLIST_VARIABLE] = ",".join([*names, name])


def import_factory(name: str) -> Callable[..., Any]:
    """Import the factory `package.module:factory`.

    Raises:
        UserError: It is neither allowed nor an entry point, or it cannot be imported.
    """
    module_name, attribute = _prepare_import(name)
    try:
        factory = getattr(importlib.import_module(module_name), attribute, None)
    except ImportError as error:
        raise _create_import_error(name, describe_error(error)) from None
    if not callable(factory):
        raise UserError(f"architecture '{name}': {module_name} has no function '{attribute}'")
    return factory


def compute_factory_checksum(name: str) -> str:
    """Return a checksum of the code in the top-level package of a factory, without importing it.

    Raises UserError as `import_factory` does.
    """
    package = _prepare_import(name)[0].partition(".")[0]
    if not (spec := find_spec(package)):
        raise _create_import_error(name, f"No module named '{package}'")
    directories = map(Path, spec.submodule_search_locations or ())
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return " ".join(map(compute_file_checksum, paths or [Path(spec.origin or "")]))


def _list_allowed_factories() -> list[str]:
    return os.environ.get(ALLOWLIST_VARIABLE, "").replace(",", " ").split()


def _prepare_import(name: str) -> tuple[str, str]:
    """Validate the factory `name`, make it importable, and return its module and attribute."""
    if not (match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name)) or ".py:" in name:
        raise UserError(f"architecture '{name}' must have the form package.module:factory")
    if name in _list_allowed_factories():
        if (directory := str(Path.cwd())) not in sys.path:
            sys.path.append(directory)
    elif name not in list_installed_factories().values():
        raise UserError(
            f"the model needs the code of {name}, which a model file may not import by itself; "
            f"if you trust that code, set {ALLOWLIST_VARIABLE}={name}"
        )
    return match[1], match[2]


def _create_import_error(name: str, cause: str) -> UserError:
    return UserError(
        f"cannot import architecture '{name}' ({cause}); install it, or add it to PYTHONPATH"
    )
