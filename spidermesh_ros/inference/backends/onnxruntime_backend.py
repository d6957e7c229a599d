"""The `onnxruntime` back end, which runs on TensorRT, CUDA or the CPU."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.inference.backends.base import BackendOptions
from spidermesh_ros.inference.backends.cache import (
    describe_graph,
    load_or_convert_model,
    validate_weights_unchanged,
)
from spidermesh_ros.inference.backends.precision_check import check_backends_agree
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.utils.files import compute_file_checksum
from spidermesh_ros.utils.onnx_runtime import ort
from spidermesh_ros.utils.parallel import CORE_COUNT, get_parallel_frame_count

_LOGGER = logging.getLogger(__name__)

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
CONVERTERS = ("onnx_conversion.py",)
_FATAL_SEVERITY = 4  # errors are also raised, and are reported from there


class OnnxRuntimeBackend:
    """Runs an export on the first execution provider that loads it. It is thread-safe.

    `device` names the provider: "cuda:N (TensorRT)", "cuda:N" or "cpu".
    """

    name = "onnxruntime"

    def __init__(self, file: ModelFile, options: BackendOptions) -> None:
        assert file.export
        self.precision: str = file.export.precision
        self._align_corners = file.export.align_corners
        self._session = _open_session(file.path, self.precision, options)
        self._input_names = [port.name for port in self._session.get_inputs()]
        gpu = f"cuda:{_parse_gpu_index(options.device)}"
        devices = {TENSORRT: f"{gpu} (TensorRT)", CUDA: gpu, CPU: "cpu"}
        self.device = devices[self._session.get_providers()[0]]

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        inputs = dict(zip(self._input_names, (rgb[None], thermal[None]), strict=False))
        return Result(self._session.run(None, inputs), letterbox, self._align_corners)


def select_providers(device: str, available: Sequence[str]) -> list[str]:
    """Return those of the `available` execution providers that suit `device`, fastest first.

    Raises UserError if `device` is a GPU and no GPU provider is available.
    """
    suitable = {"auto": (TENSORRT, CUDA, CPU), "cpu": (CPU,)}.get(device, (TENSORRT, CUDA))
    providers = [provider for provider in suitable if provider in available]
    if not providers:
        raise UserError(
            f"device '{device}' is not available: this build of ONNX Runtime has no GPU support; "
            "replace it with onnxruntime-gpu"
        )
    return providers


def has_gpu_provider() -> bool:
    """Return whether the installed ONNX Runtime is built with TensorRT or CUDA."""
    return select_providers("auto", ort.get_available_providers()) != [CPU]


def create_onnxruntime_backend(
    file: ModelFile, spec: ModelSpec, options: BackendOptions
) -> OnnxRuntimeBackend:
    """Load an export, or convert a model file through the cache.

    Raises:
        UserError: No execution provider for `options.device` loads the model, or the file does not
            support `options.precision`.
    """
    precision = options.precision
    providers = select_providers(options.device, ort.get_available_providers())
    if precision == "bfloat16":
        raise UserError("backend 'onnxruntime' has no bfloat16; use float32, float16 or int8")
    if file.export:
        exported = file.export.precision
        if precision not in ("auto", exported):
            raise UserError(
                f"{file.path} was exported in {exported}, and cannot run in {precision}"
            )
        return OnnxRuntimeBackend(file, options)
    if not find_spec("onnxscript"):
        raise UserError(
            f"backend 'onnxruntime' must export {file.path.name} first; install "
            "spidermesh_ros[export], or pass an .onnx file as the model"
        )
    if precision == "auto" and providers != [CPU]:
        candidate = _load_model_file(file, spec, replace(options, precision="float16"))
        reference_options = replace(options, device="cpu", precision="float32")
        if candidate.device != "cpu" and check_backends_agree(
            candidate, _load_model_file(file, spec, reference_options), spec
        ):
            return candidate
    precision = precision.replace("auto", "float32")
    return _load_model_file(file, spec, replace(options, precision=precision))


def _load_model_file(
    file: ModelFile, spec: ModelSpec, options: BackendOptions
) -> OnnxRuntimeBackend:
    variant = file.activations if options.precision == "int8" else options.precision
    return load_or_convert_model(
        "onnxruntime",
        f"{describe_graph(file, spec, options.head, CONVERTERS)} {variant}",
        partial(_convert_model, file, spec, options),
        lambda directory: OnnxRuntimeBackend(ModelFile.open(directory / "model.onnx"), options),
        in_subprocess=not options.blocking,
    )


def _convert_model(
    file: ModelFile, spec: ModelSpec, options: BackendOptions, directory: Path
) -> None:
    from spidermesh_ros.inference.backends.onnx_conversion import write_onnx

    write_onnx(file, spec, directory / "model.onnx", options.precision, options.head)
    validate_weights_unchanged(file)


def _open_session(path: Path, precision: str, options: BackendOptions) -> ort.InferenceSession:
    """Return a session on the fastest provider that works, with a warning for each that fails."""
    providers = select_providers(options.device, ort.get_available_providers())
    while True:
        create = partial(_create_session, path, precision, options, providers)
        try:
            if providers[0] != TENSORRT:
                return create(None)
            # ONNX Runtime's own engine cache is keyed by tensor names, and not by the weights.
            description = f"{path.name} {compute_file_checksum(path)} {ort.__version__}"
            return load_or_convert_model(
                "tensorrt", f"{description} {options.device}", create, create, not options.blocking
            )
        except RuntimeError as error:
            failure = f"{providers[0]} cannot run {path}: {describe_error(error)[-300:]}"
            if not (providers := providers[1:]):
                raise UserError(failure) from None
            _LOGGER.warning(f"{failure}; using {providers[0]}")


def _create_session(
    path: Path,
    precision: str,
    options: BackendOptions,
    providers: Sequence[str],
    engine_directory: Path | None,
) -> ort.InferenceSession:
    """Return a warmed-up session on `providers[0]`, or raise RuntimeError.

    The other providers run the operators that the first lacks. TensorRT reads its engine from
    `engine_directory`, or builds it there.
    """
    session_options = ort.SessionOptions()
    session_options.log_severity_level = _FATAL_SEVERITY
    streams = get_parallel_frame_count() if options.throughput else 1
    # An explicit count also disables thread pinning.
    thread_count = min(options.threads or CORE_COUNT, CORE_COUNT)
    session_options.intra_op_num_threads = max(1, thread_count // streams)
    # A robot's cores are shared, so idle threads must not busy-wait.
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    gpu_options = {"device_id": _parse_gpu_index(options.device)}
    tensorrt_options = {
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": engine_directory,
        # Before TensorRT 11, the types in the file have no effect without these flags.
        "trt_fp16_enable": precision == "float16",
        "trt_int8_enable": precision == "int8",
    }
    by_provider = {TENSORRT: gpu_options | tensorrt_options, CUDA: gpu_options, CPU: {}}
    provider_options = [by_provider[provider] for provider in providers]
    try:
        session = ort.InferenceSession(
            path, session_options, providers, provider_options, enable_fallback=0
        )
        session.run(None, {x.name: np.zeros(x.shape, np.uint8) for x in session.get_inputs()})
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise RuntimeError(describe_error(error)) from error
    if session.get_providers()[0] != providers[0]:
        raise RuntimeError("its shared libraries failed to load")
    return session


def _parse_gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
