"""The `openvino` back end."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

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
from spidermesh_ros.utils.openvino_runtime import core, ov
from spidermesh_ros.utils.parallel import CORE_COUNT, get_parallel_frame_count

# An INT8 model's other operators are as fast in float32 as in 16 bits, and more accurate.
_HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "f32"}
_CAPABILITIES = {"bfloat16": "BF16", "float16": "FP16"}
_FIRST_CALLS = threading.Lock()
CONVERTERS = ("openvino_backend.py", "precision_check.py")


class OpenVinoBackend:
    """Runs a compiled model on the CPU. It is thread-safe, with one request per stream."""

    name = "openvino"
    device = "cpu"

    def __init__(self, model: ov.Model, precision: str, options: BackendOptions) -> None:
        self.precision = precision
        self._align_corners = model.get_rt_info("align_corners").astype(str) == "yes"
        streams = get_parallel_frame_count() if options.throughput else 1
        settings = {
            "INFERENCE_PRECISION_HINT": _HINTS[precision],
            "INFERENCE_NUM_THREADS": min(options.threads, CORE_COUNT),
            # A robot's cores are shared; a pinned thread cannot migrate to an idle one.
            "ENABLE_CPU_PINNING": False,
            **({"NUM_STREAMS": str(streams)} if streams > 1 else {"PERFORMANCE_HINT": "LATENCY"}),
        }
        compiled = core.compile_model(model, "CPU", settings)
        self._input_count = len(compiled.inputs)
        self._idle: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for _ in range(streams):
            request = compiled.create_infer_request()
            # OpenVINO's bindings initialize in the first call, under a lock that deadlocks with the
            # GIL if a second thread enters. So the first call of each request is made here.
            with _FIRST_CALLS:
                blank = [np.zeros(port.shape, np.uint8) for port in compiled.inputs]
                request.infer(blank, share_inputs=True).to_tuple()
            self._idle.put(request)

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        request = self._idle.get()
        try:
            images = [rgb[None], thermal[None]][: self._input_count]
            outputs = request.infer(images, share_inputs=True)
        finally:
            self._idle.put(request)
        return Result(outputs.to_tuple(), letterbox, self._align_corners)


def get_16_bit_precisions() -> list[str]:
    """Return the names of the 16-bit precisions that this CPU supports natively."""
    capabilities = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [precision for precision, name in _CAPABILITIES.items() if name in capabilities]


def create_openvino_backend(
    file: ModelFile, spec: ModelSpec, options: BackendOptions
) -> OpenVinoBackend:
    """Load an export, or convert a model file through the cache.

    Raises:
        UserError: The CPU or the file does not support `options.precision`.
    """
    precision, native = options.precision, get_16_bit_precisions()
    if precision in _CAPABILITIES and precision not in native:
        raise UserError(f"this CPU has no {precision}; precision 'auto' takes the best that it has")
    if file.export:
        return _load_export(file, options)
    if precision == "auto" and not native:
        precision = "float32"
    variant = {"auto": f"auto of {native}", "int8": file.activations}.get(precision, precision)
    graph = describe_graph(file, spec, options.head, CONVERTERS)
    convert = partial(_prepare_model, file, spec, replace(options, precision=precision))
    try:
        model = load_or_convert_model(
            "openvino",
            f"{graph} {variant} {ov.__version__}",
            partial(_write_model, convert),
            lambda directory: core.read_model(directory / "model.xml"),
            in_subprocess=not options.blocking,
        )
    except OSError:  # not even a temporary file can be written, which must not stop a robot
        model = convert()
    return OpenVinoBackend(model, model.get_rt_info("precision").astype(str), options)


def _load_export(file: ModelFile, options: BackendOptions) -> OpenVinoBackend:
    assert file.export
    precision, exported = options.precision, file.export.precision
    if precision == "auto":
        is_unsupported = exported == "float16" and exported not in get_16_bit_precisions()
        precision = "float32" if is_unsupported else exported
    elif (precision == "int8") != (exported == "int8"):
        raise UserError(f"{file.path} was exported in {exported}, and cannot run in {precision}")
    try:
        model = core.read_model(file.path)
    except RuntimeError as error:
        raise UserError(f"{file.path} is damaged: {describe_error(error)[-120:]}") from None
    model.set_rt_info("yes" if file.export.align_corners else "no", "align_corners")
    return OpenVinoBackend(model, precision, options)


def _write_model(convert: Callable[[], ov.Model], directory: Path) -> None:
    model = convert()
    try:
        ov.save_model(model, directory / "model.xml", compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(f"cannot write to {directory}: {describe_error(error)}") from error


def _prepare_model(file: ModelFile, spec: ModelSpec, options: BackendOptions) -> ov.Model:
    """Convert `file`, and record its precision in the model. Precision "auto" tries 16 bits."""
    precision = options.precision
    model = _convert_model(file, spec, options.head, precision == "int8")
    validate_weights_unchanged(file)
    if precision == "auto":
        precision = get_16_bit_precisions()[0]
        candidate = OpenVinoBackend(model, precision, options)
        if not check_backends_agree(candidate, OpenVinoBackend(model, "float32", options), spec):
            precision = "float32"
    model.set_rt_info(precision, "precision")
    return model


def _convert_model(file: ModelFile, spec: ModelSpec, head: str, int8: bool) -> ov.Model:
    import torch

    from spidermesh_ros.inference.optimization.graph import DeployedGraph
    from spidermesh_ros.models.network_io import load_network

    graph = DeployedGraph(load_network(file), spec, head, file.activations if int8 else None)
    example = graph.create_example_inputs()
    with torch.no_grad():
        program = torch.export.export(graph, example, strict=False)
        model = ov.convert_model(program, input=[[*x.shape] for x in example])
    model.set_rt_info("yes" if graph.network.align_corners else "no", "align_corners")
    return model
