"""The CUDA back end's stages, run on the CPU, against preprocessing and postprocessing in NumPy."""

import gc
import weakref

import numpy as np
import pytest
import torch

from devtools import device_checks
from devtools.device_checks import compare_results, render_raw_pair, write_partial_registration
from devtools.samples import SMALL
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends import cuda_backend
from spidermesh_ros.inference.device.input_stage import InputBuffers, InputStage
from spidermesh_ros.inference.device.output_stage import OutputStage
from spidermesh_ros.inference.device.plan import MAX_CACHED_LAYOUTS, FramePlanner
from spidermesh_ros.inference.postprocess import Upsampler
from spidermesh_ros.inference.preprocess import create_raw_frame
from spidermesh_ros.inference.result import Result
from spidermesh_ros.media.images import write_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.thermal import ThermalHandling

SPEC = ModelFile.open(DEFAULT_MODEL).spec.replace_fields(input_size=SMALL)
DRIVABLE_IDS = device_checks.find_drivable_ids(SPEC)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def backends():
    device_backend = device_checks.create_device_backend(SPEC, "cpu", "float32")
    return device_backend, device_checks.create_reference_backend(SPEC, "cpu")


@pytest.fixture
def segmenters(backends):
    return [Segmenter(SPEC, backend) for backend in backends]


def assert_results_agree(result, expected, class_ids=DRIVABLE_IDS, min_agreement=0.998):
    """The default `min_agreement` allows for the many nearly equal logits at 96x128."""
    agreement, errors = compare_results(result, expected, class_ids)
    assert agreement >= min_agreement
    assert (errors <= 2).mean((1, 2)).min() >= 0.999
    np.testing.assert_array_equal(result.thermal, expected.thermal)


def upload_frame(frame):
    plan = FramePlanner().plan_frame(frame)
    buffers = InputBuffers(plan.layout, CPU)
    buffers.upload_plan(plan)
    return plan, buffers.tensors


def assert_inputs_agree(frame):
    plan, tensors = upload_frame(frame)
    inputs = InputStage(plan.layout)(**tensors)
    for image, expected in zip(
        inputs, frame.preprocess_images().create_network_inputs(), strict=True
    ):
        assert np.mean(image[0].numpy() == expected) >= 0.99
    return plan


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("size", [(48, 64), SMALL, (135, 240), (288, 512), (301, 255)], ids=str)
def test_outputs_match_reference(size, dtype, is_registered, backends, tmp_path):
    path = write_partial_registration(tmp_path / "registration.yaml", size)
    setup = open_camera_setup(path if is_registered else None)
    rgb, thermal = render_raw_pair(0, size, dtype, is_registered)
    for frame in (rgb, thermal), (None, thermal), (rgb, None):
        assert_results_agree(*(Segmenter(SPEC, each, setup)(*frame) for each in backends))


@pytest.mark.slow
def test_full_size_outputs_match_reference(tmp_path):
    spec = SPEC.replace_fields(input_size=(480, 640))
    device_backend = device_checks.create_device_backend(spec, "cpu", "float32")
    backends = device_backend, device_checks.create_reference_backend(spec, "cpu")
    for size, dtype in ((240, 320), "float32"), ((480, 640), "uint8"), ((1080, 1920), "uint16"):
        setup = open_camera_setup(write_partial_registration(tmp_path / "registration.yaml", size))
        rgb, thermal = render_raw_pair(0, size, dtype, is_registered=True)
        for frame in (rgb, thermal), (None, thermal), (rgb, None):
            results = (Segmenter(spec, each, setup)(*frame) for each in backends)
            assert_results_agree(*results, min_agreement=0.999)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("size", [(240, 320), (480, 640), (1080, 1920)], ids=str)
def test_full_size_inputs_match_reference(size, dtype, tmp_path):
    setup = open_camera_setup(write_partial_registration(tmp_path / "registration.yaml", size))
    pair = render_raw_pair(0, size, dtype, is_registered=True)
    assert assert_inputs_agree(create_raw_frame(*pair, (480, 640), SPEC.thermal, setup)).warp


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float64"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"inpaint_holes": True}, {"fixed_range": (20, 200), "scale_8_bits": True}],
    ids=["linear", "inpainted", "fixed"],
)
def test_inputs_match_for_other_scalings_with_body_mask(changes, dtype, tmp_path):
    mask = np.zeros((150, 200), np.uint8)
    mask[120:, 50:150] = 255
    write_image(tmp_path / "body.png", mask)
    path = write_partial_registration(tmp_path / "registration.yaml", mask.shape)
    rgb, thermal = render_raw_pair(0, mask.shape, dtype, is_registered=True)
    for registration in path, "aligned":
        setup = open_camera_setup(registration, "black_hot", tmp_path / "body.png")
        for image in thermal, thermal // 16, np.pad(thermal[20:-20, 20:-20], 20):
            handling = ThermalHandling(**changes)
            assert_inputs_agree(create_raw_frame(rgb, image, SMALL, handling, setup))


@pytest.mark.parametrize("align_corners", [False, True])
def test_output_stage_matches_reference_for_maps_of_other_strides(align_corners):
    torch.manual_seed(0)
    outputs = [3 * torch.randn(1, 3, 12, 16), *torch.rand(2, 1, 1, 48, 64)]
    letterbox = create_raw_frame(np.zeros((140, 250, 3), np.uint8), None, SMALL, None).letterbox
    stage = OutputStage(letterbox, [output.shape for output in outputs], align_corners)
    groups = torch.tensor([[0.0, 1, 0], [1, 0, 1]])[:, :, None, None]
    labels, *images = stage(outputs, groups)[:-1].reshape(5, 140, 250).numpy().astype(int)
    expected = Result([output.numpy() for output in outputs], letterbox, align_corners)
    assert np.mean(labels == expected.labels) >= 0.999
    errors = np.abs(np.subtract(images, device_checks.read_continuous_outputs(expected, [1])))
    assert np.mean(errors <= 2) >= 0.999


def test_later_frames_precompute_the_requested_classes(segmenters, monkeypatch):
    segmenter, reference = segmenters
    frame = render_raw_pair(0, SMALL, "uint8")
    earlier, expected = segmenter(*frame), reference(*frame)
    assert_results_agree(earlier, expected, [1, 2])
    later = segmenter(*frame)
    expected_probability = expected.compute_class_probability([1, 2]).astype(int)
    with monkeypatch.context() as patch:
        patch.delattr(Upsampler, "compute_summed_probability")
        assert np.abs(later.compute_class_probability([2, 1]) - expected_probability).max() <= 2
    assert_results_agree(earlier, expected)
    assert_results_agree(later, expected)


def test_results_remain_valid_and_cached_stages_are_bounded(backends, tmp_path):
    path = write_partial_registration(tmp_path / "registration.yaml", SMALL)
    segmenter, reference = (Segmenter(SPEC, each, open_camera_setup(path)) for each in backends)
    rgb, thermal = render_raw_pair(0, SMALL, "uint16", is_registered=True)
    result, expected = segmenter(rgb, thermal), reference(rgb, thermal)
    thermal[:] = render_raw_pair(9, SMALL, "uint16", is_registered=True)[1]
    segmenter(rgb, thermal)
    for width in range(100, 106):
        segmenter(rgb[:, :width])
    assert_results_agree(result, expected)
    assert result.rgb is rgb
    np.testing.assert_allclose(result.get_network_logits(), expected.get_network_logits(), atol=0.1)
    for cached in backends[0]._get_input_stage, backends[0]._get_output_stage:
        assert cached.cache_info().currsize == MAX_CACHED_LAYOUTS


def test_host_processes_a_frame_that_is_too_large_for_the_device(segmenters, monkeypatch):
    monkeypatch.setattr(cuda_backend, "_MAX_DEVICE_LOGITS", 1000)
    result, expected = (each(*render_raw_pair(0, (135, 240), "uint16")) for each in segmenters)
    assert type(result) is Result
    assert_results_agree(result, expected)


def test_float16_overflow_falls_back_to_float32_and_deletion_frees_memory(segmenters, caplog):
    backend = device_checks.create_device_backend(SPEC, "cpu", "float32")
    backend._module.network.classifier.weight.data *= 1e5
    backend._module.network.classifier.bias.data *= 1e5
    backend._capture_network("float16")
    frame = render_raw_pair(0, SMALL, "uint8")
    assert np.mean(Segmenter(SPEC, backend)(*frame).labels == segmenters[1](*frame).labels) > 0.999
    assert backend.precision == "float32"
    assert "overflows float16" in caplog.text
    logits = weakref.ref(backend._outputs[0])
    del backend
    gc.collect()
    assert logits() is None


@pytest.mark.slow
@torch.no_grad()
def test_whole_frame_traces_as_one_graph_without_host_synchronization(backends, tmp_path):
    size = (288, 512)
    setup = open_camera_setup(write_partial_registration(tmp_path / "registration.yaml", size))
    frame = create_raw_frame(*render_raw_pair(0, size, "uint16", True), SMALL, SPEC.thermal, setup)
    (plan, tensors), backend = upload_frame(frame), backends[0]
    input_stage = InputStage(plan.layout)
    output_stage = OutputStage(frame.letterbox, [each.shape for each in backend._outputs], False)

    def run_frame(tensors):
        return output_stage(backend._module(*input_stage(**tensors)), backend._class_groups)

    def run_without_data(graph, inputs):
        # Meta tensors have no values, so any read by the host raises an error.
        graph(*(torch.empty_like(tensor, device="meta") for tensor in inputs))
        return graph

    compiled = torch.compile(run_frame, fullgraph=True, backend=run_without_data)
    assert torch.equal(compiled(tensors), run_frame(tensors))


@pytest.mark.parametrize("backend", ["auto", "torch", "eager"])
def test_compile_is_rejected_on_a_cpu(backend):
    with pytest.raises(UserError, match="compile needs backend 'torch' on a CUDA device"):
        Segmenter.load(backend=backend, device="cpu", compile=True)
