"""The back end interface and options."""

import re
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.preprocess import RawFrame
from spidermesh_ros.inference.result import Result

BACKENDS = ("auto", "torch", "openvino", "onnxruntime", "eager")
PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")


class Backend(Protocol):
    """Runs a network at one input size."""

    name: str
    device: str

    @property
    def precision(self) -> str: ...

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        """Run on uint8 images of the model's input size."""


@runtime_checkable
class RawFrameBackend(Protocol):
    """The additional interface of a back end that preprocesses on its device."""

    def run_raw_frame(self, frame: RawFrame) -> Result:
        """Run on images at their cameras' sizes."""


@dataclass(frozen=True)
class BackendOptions:
    """The options of `Segmenter.load`. An invalid value raises UserError."""

    name: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int = 0
    head: str = "main"
    throughput: bool = False
    blocking: bool = True
    compile: bool = False

    def __post_init__(self) -> None:
        if self.name not in BACKENDS:
            raise create_choice_error("backend", self.name, BACKENDS)
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", self.device):
            raise create_choice_error("device", self.device, ("auto", "cpu", "cuda", "cuda:N"))
        if self.precision not in PRECISIONS:
            raise create_choice_error("precision", self.precision, PRECISIONS)
        if not isinstance(self.threads, int) or self.threads < 0:
            raise UserError(f"threads must be a count, or 0 for all cores, not {self.threads!r}")
