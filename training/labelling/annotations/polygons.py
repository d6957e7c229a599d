"""Import of annotated shapes: COCO, Label Studio, labelme, VOC and YOLO."""

from collections.abc import Iterator

from spidermesh_ros.errors import prefix_errors
from spidermesh_ros.media.images import IMAGE_SUFFIXES, decode_file
from spidermesh_training.data.annotations.documents import DOCUMENT_SUFFIXES, parse_document
from spidermesh_training.data.annotations.shapes import AnnotatedImage
from spidermesh_training.data.annotations.yolo import is_config_name, parse_config, parse_labels
from spidermesh_training.labelling.annotations.archive import FileReaders


def read_annotated_images(files: FileReaders) -> Iterator[AnnotatedImage]:
    """Yield each image that the export's `files` annotate; raise `UserError` if one is invalid."""
    for path, read in files.items():
        if path.suffix.lower() in DOCUMENT_SUFFIXES:
            with prefix_errors(path.name):
                document = parse_document(read(), path)
            yield from document.images if document else ()
    yield from _read_yolo_labels(files)


def _read_yolo_labels(files: FileReaders) -> Iterator[AnnotatedImage]:
    configs = (parse_config(read(), path) for path, read in files.items() if is_config_name(path))
    if not (config := next(filter(None, configs), None)):
        return
    images = {p.stem: read for p, read in files.items() if p.suffix.lower() in IMAGE_SUFFIXES}
    for path, read in files.items():
        is_label_file = "labels" in path.parts or path.stem in images
        if path.suffix.lower() == ".txt" and is_label_file and not is_config_name(path):
            # The exported image's size reveals that the tool has padded or cropped it.
            size = decode_file(images[path.stem]()).shape[:2] if path.stem in images else None
            yield parse_labels(read(), path, config)._replace(size=size)
