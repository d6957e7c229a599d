"""`Segmenter`, the Python API for segmenting RGB and thermal images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import get_class_names
from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.inference.backends.base import Backend, BackendOptions, RawFrameBackend
from spidermesh_ros.inference.backends.by_size import BackendsBySize
from spidermesh_ros.inference.backends.factory import create_backend, create_backends
from spidermesh_ros.inference.letterbox import Size
from spidermesh_ros.inference.preprocess import RawFrame, create_raw_frame
from spidermesh_ros.inference.result import Result
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.sensors.camera_setup import CameraSetup, open_camera_setup
from spidermesh_ros.sensors.registration import WORKING_DISTANCE
from spidermesh_ros.sensors.thermal import enable_8_bit_scaling

ImagePair = tuple[np.ndarray | None, np.ndarray | None]  # RGB, thermal


class Segmenter:
    """A model on a back end, with its pre- and postprocessing. Create one with `load`."""

    def __init__(
        self, spec: ModelSpec, backend: Backend, camera_setup: CameraSetup | None = None
    ) -> None:
        self.spec = spec
        self.classes = get_class_names(spec.classes)
        self.backend = backend
        self.camera_setup = camera_setup or CameraSetup()
        self.camera_size: Size | None = None  # the size of the latest frame
        self._input_size = (
            backend.select_input_size if isinstance(backend, BackendsBySize) else spec.input_size
        )

    @classmethod
    def load(
        cls,
        model: str | Path | ModelFile = DEFAULT_MODEL,
        backend: str = "auto",
        device: str = "auto",
        input_size: tuple[int, int] | None = None,
        registration: str | Path | None = None,
        thermal: Mapping[str, Any] | None = None,
        head: str = "main",
        throughput: bool = False,
        thermal_palette: str = "auto",
        body_mask: str | Path | None = None,
        working_distance: float = WORKING_DISTANCE,
        precision: str = "auto",
        threads: int | None = 0,
        blocking: bool = True,
        compile: bool = False,
    ) -> "Segmenter":
        """Load a model and prepare it for inference.

        Args:
            model: The name of a bundled model, or the path of a model file or an ONNX export.
            backend: "auto", "openvino", "onnxruntime", "torch" or "eager".
            device: "auto", "cpu", "cuda" or "cuda:N".
            input_size: Overrides the model's (height, width); a value of 0 keeps the model's.
                By default, the input size follows the camera's aspect ratio.
            registration: A registration file, a Kalibr camchain, or "aligned".
            thermal: Overrides keys of the model's thermal scaling.
            head: "main", or "auxiliary" for the thermal branch's head.
            throughput: Run calls from several threads in parallel, which increases both the
                latency of a call and the frame rate.
            thermal_palette: The false-colour palette of the thermal images.
            body_mask: An image file that is white where the RGB camera sees the robot.
            working_distance: The distance in metres at which a Kalibr camchain is evaluated.
            precision: "auto", "float32", "float16", "bfloat16" or "int8".
            threads: The maximum number of CPU threads; 0 or None for no limit.
            blocking: Whether a frame of a new aspect ratio waits until its input size is prepared.
                If False, frames are letterboxed meanwhile, models are converted in a subprocess,
                and only one thread at a time may call the segmenter.
            compile: Compile the network with `torch.compile`, which needs backend "torch" on CUDA.
                It shortens each frame, and lengthens the preparation of each input size.

        Raises:
            UserError: A file is missing or invalid, or the options are invalid or unsupported.
        """
        options = BackendOptions(
            backend, str(device), precision, threads or 0, head, throughput, blocking, compile
        )
        file = ModelFile.open(model)
        spec = file.spec.replace_thermal(enable_8_bit_scaling(thermal or {}))
        if input_size:
            sides = zip(input_size, spec.input_size, strict=True)
            spec = spec.replace_fields(input_size=[side or default for side, default in sides])
        if file.export and spec.input_size != file.spec.input_size:
            height, width = file.spec.input_size
            raise UserError(f"{file.path} is fixed at {height} by {width}; export the other size")
        if head not in file.heads:
            raise create_choice_error("head", head, file.heads)
        camera_setup = open_camera_setup(registration, thermal_palette, body_mask, working_distance)
        is_fixed = file.export or any(input_size or ())
        create = create_backend if is_fixed else create_backends
        return cls(spec, create(file, spec, options), camera_setup)

    @property
    def uses_thermal(self) -> bool:
        """Whether the model has a thermal input."""
        return self.spec.thermal is not None

    def __call__(
        self,
        rgb: np.ndarray | None = None,
        thermal: np.ndarray | None = None,
        rgb_size: tuple[int, int] | None = None,
    ) -> Result:
        """Segment one frame. Either image may be None.

        Args:
            rgb: HxWx3 uint8.
            thermal: HxW uint8, uint16 or float.
            rgb_size: The RGB camera's (height, width). If `rgb` is None, this keeps the result on
                that camera's pixel grid.

        Raises:
            UserError: No usable image is passed, or an image is invalid or not registered.
        """
        handling = self.spec.thermal
        frame = create_raw_frame(
            rgb, thermal, self._input_size, handling, self.camera_setup, rgb_size
        )
        self.camera_size = frame.letterbox.source
        result = run_backend(self.backend, frame)
        result.frame = frame
        if rgb is None:
            result.unseen = self.camera_setup.registration.get_outside_view()
        if body := self.camera_setup.body_mask:
            if rgb is not None:
                body.validate_size(rgb.shape)
            body_mask = body.resize_mask(frame.letterbox.source)
            result.unseen = body_mask if result.unseen is None else body_mask | result.unseen
        return result

    def warm_up(self, camera_size: Size | None = None) -> None:
        """Run a blank frame, so that initialization does not delay the first real frame.

        `camera_size` is (height, width); by default the latest frame's size, else the model's.
        """
        size = camera_size or self.camera_size
        blank = np.zeros((*(size or self.spec.input_size), 3), np.uint8)
        input_size = self._input_size if size else self.spec.input_size
        run_backend(self.backend, create_raw_frame(blank, None, input_size, None))


def run_backend(backend: Backend, frame: RawFrame) -> Result:
    """Run `backend` on `frame`, which the host preprocesses unless the back end's device does."""
    if isinstance(backend, BackendsBySize):
        backend = backend.get_backend(frame.letterbox.canvas)
    if isinstance(backend, RawFrameBackend):
        return backend.run_raw_frame(frame)
    return backend(*frame.preprocess_images().create_network_inputs(), frame.letterbox)
