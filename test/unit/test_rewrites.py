"""Inference optimizations must not change the results."""

import copy
import shutil

import numpy as np
import pytest
import torch

from devtools.samples import SMALL, render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.inference.device.kernel_rewrites import DEFAULT_REWRITES
from spidermesh_ros.inference.optimization.graph import DeployedGraph
from spidermesh_ros.inference.optimization.rewrites import CoarseMesh, optimize_network
from spidermesh_ros.models.mesh import Mesh, MeshInputs
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network
from spidermesh_ros.tools.random_weights import write_random_model
from spidermesh_ros.utils.parallel import parallel_map


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    "sizes", [[(5, 7), (19, 26), (10, 13), (5, 7)], [(3, 4)], [(19, 26)]], ids=str
)
@torch.no_grad()
def test_coarse_mesh_equals_mesh(sizes, align_corners):
    torch.manual_seed(0)
    parts = MeshInputs([torch.randn(1, 40, *size) for size in sizes], torch.empty(19, 26))
    mesh = Mesh([40] * len(sizes), 6, align_corners)
    coarse = CoarseMesh(mesh, [torch.Size(size) for size in (*sizes, (19, 26))])
    assert bool(coarse.taps) == (sizes != [(19, 26)])
    torch.testing.assert_close(coarse(parts), mesh(parts), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["spidermesh-lite", "spidermesh-50", "mmfanet"])
@torch.no_grad()
def test_rewrites_preserve_logits_and_remove_operations(name, tmp_path):
    write_random_model(tmp_path / "model.safetensors", name)
    original = load_network(ModelFile.open(tmp_path / "model.safetensors"))
    shutil.rmtree(tmp_path)
    # At this size, a dilation of 16 reaches only padding vertically, but not horizontally.
    optimized, size = copy.deepcopy(original), (112, 288)
    optimize_network(optimized, size, "main")
    inputs = torch.rand(1, 4, *size).split(3, dim=1)
    expected, result = original.predict_coarse(*inputs).logits, optimized.predict_coarse(*inputs)
    assert result.auxiliary_logits is None
    assert (result.logits - expected).abs().max() < 1e-3 * expected.abs().max()

    def count_batch_norms(network):
        return sum(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())

    assert count_batch_norms(optimized) <= 4 < count_batch_norms(original)
    if name == "spidermesh-50":
        kernels = [block.conv2.kernel_size for block in optimized.rgb_encoder.stages[4]]
        assert kernels == [(1, 3), (1, 1), (1, 1)]


@pytest.mark.parametrize("name", ["spidermesh-street", "mmfanet-camvid"])
@torch.no_grad()
def test_kernel_rewrites_preserve_outputs_and_remove_convolutions(name):
    file = ModelFile.open(name)
    graph = DeployedGraph(load_network(file), file.spec.replace_fields(input_size=SMALL), "main")
    inputs = [torch.tensor(image)[None] for image in render_frame(0, SMALL)[:2]]

    def count_convolutions():
        return sum(isinstance(module, torch.nn.Conv2d) for module in graph.modules())

    expected, original_count = graph(*inputs), count_convolutions()
    for rewrite in DEFAULT_REWRITES:
        rewrite(graph)
    torch.testing.assert_close(graph(*inputs), expected, atol=1e-3, rtol=0)
    assert count_convolutions() < original_count


def test_parallel_inference_gives_the_same_labels(segmenter):
    parallel = Segmenter.load(device="cpu", throughput=True)
    frames = [render_frame(index)[:2] for index in range(8)]
    results = parallel_map(lambda frame: parallel(*frame).labels, frames)
    for labels, frame in zip(results, frames, strict=True):
        np.testing.assert_array_equal(labels, segmenter(*frame).labels)
