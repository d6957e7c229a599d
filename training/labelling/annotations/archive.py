"""Access to the files and class names of an annotation tool's export, in any format."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from spidermesh_ros.classes import (
    BACKGROUND,
    NO_LABEL,
    ClassFile,
    get_canonical_name,
    get_class_names,
)
from spidermesh_ros.errors import UserError, describe_error
from spidermesh_training.data.annotations.shapes import to_posix_path

FileReaders = dict[PurePosixPath, Callable[[], bytes]]  # a read function for each path
_MAX_FILE_BYTES = 500_000_000
_SYSTEM_FILENAMES = ("thumbs.db", "desktop.ini")


@contextmanager
def open_export(path: Path) -> Iterator[FileReaders]:
    """Yield readers for the files of a zip archive, a directory or a single JSON file.

    Files are read in memory, so no path from the export is ever written to.

    Raises:
        UserError: The zip archive is invalid, or a file exceeds 500 MB.
    """
    try:
        if path.is_dir() or path.suffix.lower() == ".json":
            root, paths = (path, path.rglob("*")) if path.is_dir() else (path.parent, [path])
            files = [file for file in paths if not file.is_dir()]
            yield _filter_files(
                {str(f.relative_to(root)): (f.stat().st_size, f.read_bytes) for f in files}
            )
        else:
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.infolist() if not member.is_dir()]
                entries = {m.filename: (m.file_size, partial(archive.read, m)) for m in members}
                yield _filter_files(entries)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"it is not a valid zip file: {describe_error(error)}") from None


def _filter_files(entries: Mapping[str, tuple[int, Callable[[], bytes]]]) -> FileReaders:
    files = {}
    for name, (size, read) in sorted(entries.items()):
        path = to_posix_path(name)
        if name.endswith("\\") or path.name[0] == "." or path.name.lower() in _SYSTEM_FILENAMES:
            continue
        if size > _MAX_FILE_BYTES:
            raise UserError(f"{path.name} is larger than {_MAX_FILE_BYTES:,} bytes")
        files[path] = read
    return files


class ToolClassNames:
    """Translates between a data set's classes and their names in an annotation tool.

    Attributes:
        background_id: The label of unannotated pixels: a class id, or NO_LABEL to ignore them.
        escaped: For each class, a unique name that is valid in CVAT's label map.
    """

    def __init__(self, file: ClassFile, source: Path) -> None:
        """Raise UserError, naming the path `source`, if `file` does not define a background."""
        if file.background is None and file.background_id is None:
            raise UserError(
                f"{source} does not set the class of unannotated pixels; add "
                "`background: CLASS`, or `background: none` to ignore them"
            )
        self.background_id = NO_LABEL if file.background_id is None else file.background_id
        self._names = get_class_names(file.classes)
        # CVAT's label map separates fields with colons, and treats a leading # as a comment.
        self.escaped: list[str] = []
        for index, name in enumerate(self._names):
            escaped = re.sub(r"^#|[:\n\r]", "_", name).strip()
            is_other_class = escaped != name and escaped in self._names
            is_duplicate = is_other_class or escaped in (BACKGROUND, *self.escaped)
            self.escaped.append(f"{escaped}_{index}" if is_duplicate else escaped)

    def get_class_id(self, name: str) -> int:
        """Return the class id of the tool's label `name`, matched exactly, caseless or by synonym.

        Raises:
            UserError: No single class matches `name`.
        """
        if name == "__ignore__":  # labelme's ignore label
            return NO_LABEL
        if name == BACKGROUND:  # CVAT's label for unannotated pixels
            return self.background_id
        for key in (str, str.casefold, get_canonical_name):
            for names in (self.escaped, self._names):
                matches = [index for index, known in enumerate(names) if key(known) == key(name)]
                if len(matches) == 1:
                    return matches[0]
        if get_canonical_name(name) == BACKGROUND:
            return self.background_id
        raise UserError(f"the label '{name}' is not in dataset.yaml; add it there, or rename it")
