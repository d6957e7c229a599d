"""RGB-thermal semantic segmentation for ROS 2."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spidermesh_ros.inference.segmenter import Segmenter

__all__ = ["DEFAULT_MODEL", "Segmenter"]

DEFAULT_MODEL = "spidermesh-street"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that launch files and `--help` start at once.
    if name == "Segmenter":
        from spidermesh_ros.inference.segmenter import Segmenter

        return Segmenter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
