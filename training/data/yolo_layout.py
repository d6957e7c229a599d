"""The YOLO layouts of Ultralytics, Roboflow, Label Studio, CVAT and Darknet."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import find_images
from spidermesh_ros.utils.files import read_lines
from spidermesh_training.data.annotations.shapes import to_posix_path
from spidermesh_training.data.annotations.yolo import (
    YoloConfig,
    is_config_name,
    parse_config,
    parse_labels,
)
from spidermesh_training.data.dataset import Dataset
from spidermesh_training.data.export_builder import (
    Entry,
    ExportBuilder,
    find_split_name,
    replace_directory,
)


def open_yolo_dataset(root: Path, config_path: Path | None = None) -> Dataset | None:
    """Open the YOLO data set in `root`, or return None if it has no class list or no images.

    `config_path` selects one of several `data.yaml` files. An invalid one raises `UserError`.
    """
    if not (found := _find_config(root, config_path)):
        return None
    root, (config_path, config) = Path(os.path.normpath(root)), found
    builder = ExportBuilder(root, "yolo")
    for split, images in _list_split_images(root, config_path, config).items():
        sources = {i: _find_label_file(i, root, config) for i in images if isinstance(i, Path)}
        is_labelled = any(sources.values())
        for image in images:
            if isinstance(image, str):
                builder.add_entry(split, image)
            elif is_labelled:
                builder.add_entry(split, _read_entry(image, sources[image], config))
            elif config.splits:
                builder.add_entry(split, Entry(image, None))
    if not builder.entries:
        return None
    if not config.mask_directory:
        return builder.create_shape_dataset(config.names.values())
    ids = {stored: index for index, stored in enumerate(config.names)}
    mapping = (config.label_mapping or {}).items()
    ids |= {key: ids.get(int(to), NO_LABEL) if to.isdigit() else NO_LABEL for key, to in mapping}
    return builder.create_mask_dataset(list(config.names.values()), ids)


def _find_config(root: Path, chosen: Path | None) -> tuple[Path, YoloConfig] | None:
    """Prefer YAML to a plain list of names, which may also be in a subdirectory."""
    for patterns in (("*.yaml", "*.yml"), ("*",), ("*/classes.txt", "*/_darknet.labels")):
        paths = [chosen] if chosen else sorted(p for each in patterns for p in root.glob(each))
        configs = {
            path: config
            for path in paths
            if is_config_name(PurePosixPath(path)) and not path.name.startswith(".")
            if (config := parse_config(path.read_bytes(), PurePosixPath(path)))
        }
        for path, config in configs.items():
            if path.stem == "data" or all(other == config for other in configs.values()):
                return path, config
        if configs:
            names = ", ".join(str(path.relative_to(root)) for path in configs)
            raise UserError(f"{root} has several YOLO files ({names}); pass one as the data set")
    return None


def _list_split_images(
    root: Path, config_path: Path, config: YoloConfig
) -> dict[str, list[Path | str]]:
    """Return each split's images, with an error message in place of each missing path."""
    splits: dict[str, list[Path | str]] = {}
    bases = [root / to_posix_path(config.base), root]
    for name, entries in config.splits.items():
        if name != "train" and entries == config.splits.get("train"):
            continue  # Ultralytics requires `val`, so a data set without one repeats `train`
        paths = {entry: _resolve_path(entry, bases) for entry in entries}
        # Roboflow lists all three splits, including those that it did not write.
        if any(paths.values()):
            splits[name] = []
            for entry, path in paths.items():
                missing = [f"{config_path} lists '{entry}', which does not exist"]
                splits[name] += _list_images(path, bases) if path else missing
    if config.splits and not splits:
        entry = next(iter(config.splits.values()))[0]
        raise UserError(f"{config_path} lists '{entry}', which does not exist")
    if not config.splits:
        images = find_images(root)
        in_directory = [image for image in images if "images" in image.relative_to(root).parts]
        for image in in_directory or images:
            splits.setdefault(find_split_name(image.parent, root) or "train", []).append(image)
    return splits


def _resolve_path(entry: str, bases: list[Path]) -> Path | None:
    """Return the first existing path among `entry` and its tails, relative to `bases`.

    Exports keep the paths of another machine, and Roboflow's begin with a spurious `../`.
    """
    parts = to_posix_path(entry.strip()).parts
    tails = [parts[index:] for index in range(len(parts))] or [()]
    if ".." in parts[:1]:
        tails[:2] = tails[1::-1]
    candidates = (base.joinpath(*tail) for tail in tails for base in bases)
    return next((Path(os.path.normpath(path)) for path in candidates if path.exists()), None)


def _list_images(path: Path, bases: list[Path]) -> Iterator[Path | str]:
    if path.is_dir():
        yield from find_images(path / "images" if (path / "images").is_dir() else path)
        return
    for line in dict.fromkeys(read_lines(path)):
        image = _resolve_path(line, [path.parent, *bases])
        yield image or f"{path} lists '{line}', which does not exist"


def _find_label_file(image: Path, root: Path, config: YoloConfig) -> Path | None:
    directory = config.mask_directory or "labels"
    suffixes = (".png", ".PNG", ".bmp", ".tif") if config.mask_directory else (".txt",)
    candidates = [replace_directory(image, root.parent, ["images"], directory)]
    if not config.mask_directory:
        candidates += [image, image.parent.parent / directory / image.name]
    paths = (path.with_suffix(suffix) for path in candidates if path for suffix in suffixes)
    return next(filter(Path.is_file, paths), None)


def _read_entry(image: Path, source: Path | None, config: YoloConfig) -> Entry | str:
    if config.mask_directory:
        return Entry(image, source) if source else f"{image} has no mask in {config.mask_directory}"
    # An image without a label file has no objects.
    data, source = (source.read_bytes(), source) if source else (b"", image)
    try:
        return Entry(image, source, parse_labels(data, PurePosixPath(source), config))
    except UserError as error:
        return str(error)
