"""The `torch` back end on a GPU: raw frames to uint8 images, with one pinned copy each way.

The input stage, the network and the output stage are separate CUDA graphs on one stream. So a lost
camera or a new image size does not capture or compile the network again.
"""

import copy
import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spidermesh_ros.classes import DRIVABLE, find_class_ids, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.precision_check import check_backends_agree
from spidermesh_ros.inference.device.cuda_graph import GraphedFunction
from spidermesh_ros.inference.device.input_stage import InputBuffers, InputStage
from spidermesh_ros.inference.device.kernel_rewrites import DEFAULT_REWRITES, Rewrite
from spidermesh_ros.inference.device.output_stage import CLASS_PROBABILITY, OutputStage
from spidermesh_ros.inference.device.plan import (
    MAX_CACHED_LAYOUTS,
    FramePlan,
    FramePlanner,
    InputLayout,
)
from spidermesh_ros.inference.device.result import ClassRequest, DeviceResult
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.optimization.graph import DeployedGraph
from spidermesh_ros.inference.preprocess import RawFrame
from spidermesh_ros.inference.result import Result
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network import Network

_LOGGER = logging.getLogger(__name__)

_WARM_UP_RUNS = 3  # cuDNN and cuBLAS choose kernels and allocate, which must precede capture
# The host handles a frame with more full-size logits: 512 MB, or 3840x2160 with 16 classes.
_MAX_DEVICE_LOGITS = 2**27


class CudaBackend:
    """Replays captured CUDA graphs. It falls back to float32 if float16 overflows.

    On a CPU `device` it calls the same stages without capturing them, which the tests use.
    """

    name = "torch"
    precision: str
    _run_network: GraphedFunction

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        head: str,
        device: torch.device,
        precision: str,
        compile: bool = False,
        rewrites: Sequence[Rewrite] = DEFAULT_REWRITES,
    ) -> None:
        """With `compile`, `torch.compile` replaces `rewrites`; its failure raises UserError."""
        self.device = str(device)
        self._device, self._rewrites = device, rewrites
        self._align_corners = network.align_corners
        self._lock = threading.Lock()
        self._planner = FramePlanner()
        self._module = DeployedGraph(network.to(device), spec, head).to(device)
        shapes = (1, *spec.input_size, 3), (1, *spec.input_size)
        self._inputs = [torch.zeros(shape, dtype=torch.uint8, device=device) for shape in shapes]
        examples = self._module(*self._inputs)
        self._outputs = [torch.zeros(example.shape, device=device) for example in examples]
        self._module.cpu()  # the float32 weights stay in host memory, in case float16 overflows

        drivable_ids = find_class_ids(get_class_names(spec.classes), DRIVABLE)
        self._request = ClassRequest(frozenset(drivable_ids))
        self._class_groups = torch.zeros(2, len(spec.classes), 1, 1, device=device)
        self._select_classes(self._request.class_ids)
        # These must not refer to `self`, so that deleting it frees the device's memory at once.
        cache = lru_cache(MAX_CACHED_LAYOUTS)
        self._get_input_stage = cache(partial(_create_input_stage, self._inputs))
        self._get_output_stage = cache(
            partial(_create_output_stage, self._outputs, self._class_groups, self._align_corners)
        )

        if precision == "auto":
            self._capture_network("float32")
            reference = copy.copy(self)
            self._capture_network("float16")
            if not check_backends_agree(self, reference, spec):
                self.precision, self._run_network = reference.precision, reference._run_network
        if precision != "auto" or compile:
            self._capture_network(self.precision if precision == "auto" else precision, compile)

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        plan = FramePlan(Letterbox(letterbox.canvas, letterbox.canvas), rgb, thermal)
        return self._run_plan(plan, letterbox)

    def run_raw_frame(self, frame: RawFrame) -> Result:
        """Run on images at their cameras' sizes, which the device preprocesses."""
        if self._is_too_large(frame.letterbox):
            return self(*frame.preprocess_images().create_network_inputs(), frame.letterbox)
        plan = self._planner.plan_frame(frame)
        if plan.thermal is not None and plan.warp:
            # `Result.thermal` is warped on first access, when the caller may have reused its array.
            frame.thermal = plan.thermal.copy()
        return self._run_plan(plan, frame.letterbox)

    @torch.no_grad()
    def _run_plan(self, plan: FramePlan, letterbox: Letterbox) -> Result:
        with self._lock, self._select_device():
            buffers, run_input_stage = self._get_input_stage(plan.layout)
            buffers.upload_plan(plan)
            run_input_stage()
            result, is_finite = self._compute_result(letterbox)
            if not is_finite and self.precision == "float16":
                self._capture_network("float32")
                _LOGGER.warning("the model overflows float16, and continues more slowly in float32")
                result, _ = self._compute_result(letterbox)
        return result

    def _compute_result(self, letterbox: Letterbox) -> tuple[Result, bool]:
        """Run the network, wait for the device, and return whether the logits are finite too."""
        self._run_network()
        if self._is_too_large(letterbox):
            arrays = [output.to("cpu", copy=True).numpy() for output in self._outputs]
            is_finite = bool(np.isfinite(arrays[0]).all())
            return Result(arrays, letterbox, self._align_corners), is_finite
        if (class_ids := self._request.class_ids) != self._class_ids:
            self._select_classes(class_ids)
        packed, run_output_stage = self._get_output_stage(letterbox)
        run_output_stage()
        # Each result owns these two, because the next replay overwrites the graphs' outputs.
        logits = self._outputs[0].clone()
        pinned = torch.empty(len(packed), dtype=torch.uint8, pin_memory=packed.is_cuda)
        data = pinned.copy_(packed).numpy()
        planes = data[:-1].reshape(-1, *letterbox.source)
        arguments = planes, logits, letterbox, self._align_corners, class_ids, self._request
        return DeviceResult(*arguments), bool(data[-1])

    def _is_too_large(self, letterbox: Letterbox) -> bool:
        return math.prod(letterbox.source) * self._outputs[0].shape[1] > _MAX_DEVICE_LOGITS

    def _select_device(self) -> AbstractContextManager:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _select_classes(self, class_ids: frozenset[int]) -> None:
        is_selected = torch.tensor([i in class_ids for i in range(self._class_groups.shape[1])])
        self._class_groups.copy_(torch.stack([is_selected, ~is_selected])[:, :, None, None])
        self._class_ids = class_ids

    def _capture_network(self, precision: str, compile: bool = False) -> None:
        """Replace the network's graph. The old one stays valid if this fails."""
        module = copy.deepcopy(self._module).to(self._device)
        inputs, outputs = self._inputs, self._outputs
        with self._select_device(), torch.backends.cudnn.flags(True, benchmark=True):
            for rewrite in () if compile else self._rewrites:
                rewrite(module)
            module.to(getattr(torch, precision)).to(memory_format=torch.channels_last)
            forward = _compile_module(module, inputs) if compile else module
            run_network = GraphedFunction(
                lambda: _copy_tensors(forward(*inputs), outputs), self._device
            )
            run_network.capture_graph(_WARM_UP_RUNS)
        self.precision, self._run_network = precision, run_network


def _compile_module(module: DeployedGraph, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    try:
        compiled = torch.compile(module, dynamic=False)
        compiled(*inputs)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"torch.compile failed ({reason}); set compile to false") from error
    return compiled


def _copy_tensors(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)


def _create_input_stage(
    network_inputs: Sequence[Tensor], layout: InputLayout
) -> tuple[InputBuffers, GraphedFunction]:
    device = network_inputs[0].device
    buffers, stage = InputBuffers(layout, device), InputStage(layout).to(device)
    return buffers, GraphedFunction(
        lambda: _copy_tensors(stage(**buffers.tensors), network_inputs), device
    )


def _create_output_stage(
    outputs: Sequence[Tensor], class_groups: Tensor, align_corners: bool, letterbox: Letterbox
) -> tuple[Tensor, GraphedFunction]:
    device = class_groups.device
    stage = OutputStage(letterbox, [output.shape for output in outputs], align_corners).to(device)
    byte_count = (CLASS_PROBABILITY + len(outputs)) * math.prod(letterbox.source) + 1
    packed = torch.zeros(byte_count, dtype=torch.uint8, device=device)
    return packed, GraphedFunction(
        lambda: _copy_tensors([stage(outputs, class_groups)], [packed]), device
    )
