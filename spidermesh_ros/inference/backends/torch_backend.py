"""The `torch` back end for the CPU, and the `eager` reference back end."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.optimization.graph import DeployedGraph, Normalize, get_head_logits
from spidermesh_ros.inference.result import Result
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network import Network
from spidermesh_ros.utils.parallel import CORE_COUNT


class TensorResult(Result):
    """A result whose outputs stay torch tensors on their device until they are read."""

    def _get_output_array(self, output: int) -> np.ndarray:
        return self._outputs[output][0].contiguous().cpu().numpy()

    def _compute_labels(self) -> np.ndarray:
        logits, box = self._outputs[0], self._letterbox
        if logits.shape[-2:] != box.canvas:
            logits = F.interpolate(
                logits, box.canvas, mode="bilinear", align_corners=self._align_corners
            )
        logits = logits[:, :, box.window[0], box.window[1]]
        if box.content != box.source:
            logits = F.interpolate(logits, box.source, mode="bilinear")
        return logits[0].argmax(0).byte().cpu().numpy()


_original_thread_count = 0


def choose_device(device: str) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N". Raises UserError if the device is missing."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(device)
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        device_count = torch.cuda.device_count()
        raise UserError(
            f"device '{device}' is not available: torch finds {device_count} CUDA devices"
        )
    return chosen


def limit_torch_threads(threads: int) -> None:
    """Limit torch's thread count for the whole process; 0 restores the original count."""
    global _original_thread_count
    if threads:
        _original_thread_count = _original_thread_count or torch.get_num_threads()
        torch.set_num_threads(min(threads, CORE_COUNT))
    elif _original_thread_count:
        torch.set_num_threads(_original_thread_count)
        _original_thread_count = 0


def _create_batch(image: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(image)[None].to(device)


class TorchBackend:
    """The back end for a CPU without OpenVINO, and for validation on any device."""

    name = "torch"

    def __init__(
        self, network: Network, spec: ModelSpec, head: str, device: torch.device, precision: str
    ) -> None:
        self.device, self.precision = str(device), precision
        self._device = device
        self._align_corners = network.align_corners
        graph = DeployedGraph(network.to(device), spec, head)
        graph = graph.to(device, getattr(torch, precision))
        self._graph = graph.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        outputs = self._graph(
            _create_batch(rgb, self._device), _create_batch(thermal, self._device)
        )
        arrays = [output.float().contiguous().cpu().numpy() for output in outputs]
        return Result(arrays, letterbox, self._align_corners)


class EagerBackend:
    """The plain float32 module and a torch argmax: the reference for results and for speed."""

    name = "eager"
    precision = "float32"

    def __init__(self, network: Network, spec: ModelSpec, head: str, device: torch.device) -> None:
        self.device = str(device)
        self._device = device
        self._head = head
        self._normalize = Normalize(spec.normalization).to(device)
        self._network = network.eval().to(device)

    @torch.inference_mode()
    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        network = self._network
        inputs = self._normalize(
            _create_batch(rgb, self._device), _create_batch(thermal, self._device)
        )
        prediction = network(*(tensor.contiguous() for tensor in inputs))
        outputs = get_head_logits(prediction, self._head), *network.compute_demand_maps(prediction)
        return TensorResult(outputs, letterbox, network.align_corners)
