"""Back end selection. Each back end is imported on demand, since torch takes seconds to load."""

import ctypes
import platform
from dataclasses import replace
from importlib.util import find_spec

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.base import Backend, BackendOptions
from spidermesh_ros.inference.backends.by_size import BackendsBySize
from spidermesh_ros.inference.backends.cache import validate_weights_unchanged
from spidermesh_ros.inference.letterbox import Size
from spidermesh_ros.models.model_file import ModelFile, ModelSpec, find_model
from spidermesh_ros.utils.parallel import limit_threads


def create_backends(file: ModelFile, spec: ModelSpec, options: BackendOptions) -> BackendsBySize:
    """Return back ends for any camera shape, all at the precision chosen for the model's size."""
    first = create_backend(file, spec, options)
    resolved_options = replace(options, precision=first.precision)
    file = replace(file, path=file.path.absolute())

    def create_backend_for_size(size: Size) -> Backend:
        validate_weights_unchanged(file)
        return create_backend(file, spec.replace_fields(input_size=size), resolved_options)

    return BackendsBySize(spec.input_size, first, create_backend_for_size, options.blocking)


def create_backend(file: ModelFile, spec: ModelSpec, options: BackendOptions) -> Backend:
    """Return a back end for `spec.input_size`. Raises UserError if `options` are unsupported."""
    if not file.export and not find_spec("torch"):
        raise UserError(
            f"{file.path.name} needs torch, which is not installed; run `spidermesh export` on a "
            "machine with the default installation, and pass the .onnx file as the model"
        )
    if options.name == "auto":
        options = replace(options, name=_choose_backend(file, options))
    if options.compile and not _is_torch_on_cuda(options):
        raise UserError("compile needs backend 'torch' on a CUDA device; set compile to false")
    limit_threads(options.threads)

    if options.name in ("torch", "eager"):
        if file.export:
            raise UserError(
                f"{file.path} is an export, which needs backend 'openvino' or 'onnxruntime'"
            )
        if options.precision == "int8":
            raise UserError("precision 'int8' needs backend 'openvino' or 'onnxruntime'")
        return _create_torch_backend(file, spec, options)
    if not find_spec(options.name):
        raise UserError(
            f"backend '{options.name}' is not installed; install spidermesh_ros[{options.name}]"
        )
    if options.precision == "int8" and not (file.export or file.activations):
        raise UserError(
            f"{file.path} has no calibration for precision 'int8', as the bundled models have; "
            "make an INT8 file of it with `spidermesh export --int8 DATA`"
        )
    if options.name == "onnxruntime":
        from spidermesh_ros.inference.backends.onnxruntime_backend import create_onnxruntime_backend

        return create_onnxruntime_backend(file, spec, options)
    if options.device.startswith("cuda"):
        raise UserError(
            "backend 'openvino' runs on the CPU; for CUDA use backend 'torch' or 'onnxruntime'"
        )
    from spidermesh_ros.inference.backends.openvino_backend import (
        create_openvino_backend,
        get_16_bit_precisions,
    )

    is_32_bit_auto = options.precision == "auto" and not get_16_bit_precisions()
    if is_32_bit_auto and _is_int8_validated(file, options.head):
        options = replace(options, precision="int8")
    return create_openvino_backend(file, spec, options)


def _choose_backend(file: ModelFile, options: BackendOptions) -> str:
    """Return the name of the fastest installed back end that supports `file` and `options`."""
    can_use_torch = not file.export and options.precision != "int8"
    general_backend = "torch" if can_use_torch else "onnxruntime"
    if options.device.startswith("cuda") or not find_spec("openvino"):
        return general_backend
    if options.device == "auto" and _is_cuda_available(general_backend):
        return general_backend
    return "openvino"


def _is_torch_on_cuda(options: BackendOptions) -> bool:
    return options.name == "torch" and options.device != "cpu" and _is_cuda_available("torch")


def _is_int8_validated(file: ModelFile, head: str) -> bool:
    """Return whether INT8 is measured to be faster than float32 and nearly as accurate."""
    is_default = file.path.resolve() == find_model(DEFAULT_MODEL).resolve()
    return is_default and head == "main" and platform.machine() == "x86_64"


def _create_torch_backend(file: ModelFile, spec: ModelSpec, options: BackendOptions) -> Backend:
    from spidermesh_ros.inference.backends.cuda_backend import CudaBackend
    from spidermesh_ros.inference.backends.torch_backend import (
        EagerBackend,
        TorchBackend,
        choose_device,
        limit_torch_threads,
    )
    from spidermesh_ros.models.network_io import load_network

    limit_torch_threads(options.threads)
    network, device = load_network(file), choose_device(options.device)
    head, precision = options.head, options.precision
    if options.name == "eager":
        if precision not in ("auto", "float32"):
            raise UserError(f"backend 'eager' is float32 only; for {precision} use another")
        return EagerBackend(network, spec, head, device)
    if device.type == "cuda":
        return CudaBackend(network, spec, head, device, precision, options.compile)
    return TorchBackend(network, spec, head, device, precision.replace("auto", "float32"))


def _is_cuda_available(backend: str) -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # without the driver, the library need not be imported to ask
    except OSError:
        return False
    if backend == "torch":
        import torch

        return torch.cuda.is_available()
    if not find_spec("onnxruntime"):
        return False
    from spidermesh_ros.inference.backends.onnxruntime_backend import has_gpu_provider

    return has_gpu_provider()
