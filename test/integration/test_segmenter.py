"""`Segmenter`: back ends, upsampling, input validation, model files and the conversion cache."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F

from devtools.samples import SMALL, compute_iou, render_frame, write_registration
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.postprocess import Upsampler
from spidermesh_ros.models.model_file import ModelFile, list_bundled_models
from spidermesh_ros.sensors.camera_setup import open_camera_setup

DEFAULT_PATH = list_bundled_models()[DEFAULT_MODEL]
CAR, PERSON = 1, 2


@pytest.fixture(scope="module")
def eager():
    return Segmenter.load(backend="eager", device="cpu")


@pytest.fixture(scope="module")
def float32_segmenter():
    return Segmenter.load(device="cpu", precision="float32")


@pytest.mark.parametrize("size", [(480, 640), (720, 1280), (241, 317), (600, 300)])
@pytest.mark.parametrize(
    "backend", ["openvino", "torch", pytest.param("onnxruntime", marks=pytest.mark.slow)]
)
def test_back_ends_agree_with_eager_at_any_size(backend, size, eager):
    fast = Segmenter.load(backend=backend, device="cpu", precision="float32")
    assert fast.backend.name == backend
    rgb, thermal, _ = render_frame(3, size)
    result, expected = fast(rgb, thermal), eager(rgb, thermal)
    assert (result.labels == expected.labels).mean() >= 0.999
    for name in ("labels", "confidence", "demand_rgb", "demand_thermal"):
        image = getattr(result, name)
        assert (image.shape, image.dtype) == (size, np.uint8)
        assert np.abs(image.astype(int) - getattr(expected, name)).mean() < 0.5


@pytest.mark.parametrize("align_corners", [False, True])
def test_upsampler_equals_full_resize_on_random_logits(align_corners):
    logits = torch.randn(1, 19, 23, 31, generator=torch.Generator().manual_seed(0))
    full = F.interpolate(logits, (90, 123), mode="bilinear", align_corners=align_corners)[0]
    upsampler = Upsampler(logits[0].numpy(), Letterbox((90, 123), (90, 123)), align_corners)
    np.testing.assert_array_equal(upsampler.argmax(), full.argmax(0))
    error = np.abs(upsampler.compute_top_probability() - full.softmax(0).amax(0).numpy() * 255)
    assert np.mean(error < 0.51) > 0.99


@pytest.mark.parametrize("class_count", [2, 3, 9])
def test_labels_of_large_image_equal_full_resize(class_count):
    logits = torch.randn(1, class_count, 30, 40, generator=torch.Generator().manual_seed(0))
    full = F.interpolate(logits, (600, 800), mode="bilinear")[0]
    labels = Upsampler(logits[0].numpy(), Letterbox((600, 800), (600, 800)), False).argmax()
    assert np.count_nonzero(labels != full.argmax(0).numpy()) <= 2  # ties within rounding


@pytest.mark.parametrize("align_corners", [False, True])
def test_confidence_is_exact_between_two_classes(align_corners):
    coarse = 9 * torch.randn(1, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    logits = F.interpolate(coarse, (23, 31), mode="bicubic")
    full = F.interpolate(logits, (90, 123), mode="bilinear", align_corners=align_corners)[0]
    upsampler = Upsampler(logits[0].numpy(), Letterbox((90, 123), (90, 123)), align_corners)
    np.testing.assert_allclose(
        upsampler.compute_top_probability(), full.softmax(0).amax(0) * 255, atol=3
    )


@pytest.mark.parametrize(
    ("daylight", "cameras"), [(1, "both"), (0, "both"), (1, "rgb"), (0, "thermal")]
)
def test_default_model_segments_cars_and_people(daylight, cameras, segmenter):
    frames = [render_frame(index, daylight=daylight) for index in (0, 10, 20)]
    used = ("rgb", "thermal") if cameras == "both" else [cameras]
    labels = np.stack([segmenter(**{c: getattr(f, c) for c in used}).labels for f in frames])
    ground_truth = np.stack([frame.labels for frame in frames])
    assert compute_iou(labels, ground_truth, CAR) > 0.5
    assert compute_iou(labels, ground_truth, PERSON) > 0.4


@pytest.mark.parametrize(
    "camera",
    [
        lambda grey: grey.astype(np.uint16) * 40 + 21_000,
        lambda grey: grey / 8 + 285.0,
        lambda grey: cv2.normalize(grey, None, 0, 255, cv2.NORM_MINMAX),
    ],
    ids=["counts", "kelvin", "gain control"],
)
def test_other_thermal_cameras_give_nearly_the_same_labels(camera, segmenter):
    rgb, thermal, _ = render_frame(10, daylight=0)
    labels, expected = segmenter(rgb, camera(thermal)).labels, segmenter(rgb, thermal).labels
    assert min(compute_iou(labels, expected, CAR), compute_iou(labels, expected, PERSON)) > 0.7


def test_demand_maps_vary_and_increase_for_a_missing_camera(segmenter):
    rgb, thermal, _ = render_frame()
    before = segmenter(rgb, thermal)
    assert min(before.demand_rgb.std(), before.demand_thermal.std()) > 3
    assert segmenter(None, thermal).demand_rgb.mean() > before.demand_rgb.mean() + 25
    assert segmenter(rgb, None).demand_thermal.mean() > before.demand_thermal.mean() + 25


def test_result_remains_valid_after_later_frames(segmenter):
    first, expected_labels = segmenter(*render_frame(0)[:2]), segmenter(*render_frame(0)[:2]).labels
    segmenter(*render_frame(9)[:2])
    np.testing.assert_array_equal(first.labels, expected_labels)


def test_wide_image_is_letterboxed_not_stretched():
    segmenter = Segmenter.load(device="cpu", input_size=(480, 640))
    rgb, thermal, _ = (image[60:420] for image in render_frame())
    padded = [np.pad(i, [(60, 60)] + [(0, 0)] * (i.ndim - 1)) for i in (rgb, thermal)]
    assert (segmenter(rgb, thermal).labels == segmenter(*padded).labels[60:420]).mean() > 0.995


def test_pixels_outside_every_camera_view_are_255(segmenter, tmp_path):
    shift = [[1, 0, 100], [0, 1, 0], [0, 0, 1]]
    path = write_registration(tmp_path / "r.yaml", shift, (480, 640), (480, 400))
    narrow = Segmenter(segmenter.spec, segmenter.backend, open_camera_setup(path))
    rgb, thermal, _ = render_frame()
    thermal_only = narrow(None, thermal[:, 100:500])
    outside = np.r_[:100, 500:640]
    assert (thermal_only.labels[:, outside] == 255).all()
    assert not thermal_only.confidence[:, outside].any()
    assert thermal_only.labels[:, 100:500].max() < len(segmenter.classes)
    assert compute_iou(narrow(rgb, thermal[:, 100:500]).labels, render_frame().labels, CAR) > 0.6


@pytest.mark.parametrize(
    ("rgb", "thermal", "message"),
    [
        (None, None, "needs an RGB or a thermal image"),
        (render_frame().rgb / 255, None, "uint8"),
        ("image.png", None, "not str"),
        (render_frame().rgb[:0], None, "empty"),
        (render_frame().rgb, render_frame().thermal[::2, ::2], "not registered"),
        (render_frame().rgb, render_frame().rgb, "false colour"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_images_raise_specific_errors(rgb, thermal, message, segmenter):
    with pytest.raises(UserError, match=message):
        segmenter(rgb, thermal)


def test_rgb_only_model_has_no_demand_maps_and_requires_rgb(rgb_model):
    segmenter = Segmenter.load(rgb_model, "torch", "cpu")
    result = segmenter(*render_frame()[:2])
    assert (result.labels.shape, result.demand_rgb) == ((480, 640), None)
    with pytest.raises(UserError, match="needs an RGB image"):
        segmenter(None, render_frame().thermal)


def test_default_model_file_is_small_and_has_provenance_metadata():
    spec = ModelFile.open(DEFAULT_MODEL).spec
    assert DEFAULT_PATH.stat().st_size < 12e6
    assert {array.dtype.name for array in load_file(DEFAULT_PATH).values()} == {"float16", "int64"}
    assert spec.training["model_labelled_by"]
    assert "MFNet" in spec.terms
    assert "/" not in json.dumps(spec.training)


def write_modified_model(path, **changes):
    with safe_open(DEFAULT_PATH, "numpy") as file:
        metadata = file.metadata()
    metadata["spidermesh"] = json.dumps(json.loads(metadata["spidermesh"]) | changes)
    save_file(load_file(DEFAULT_PATH), path, metadata)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "neither a file nor one of .*spidermesh-lite-mfnet"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(DEFAULT_PATH.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(DEFAULT_PATH.read_bytes()[:-4] + b"oops"), "checksum"),
        (lambda path: save_file({"w": np.ones(1)}, path), "no spidermesh metadata"),
        (lambda path: write_modified_model(path, format=99), "newer"),
        (lambda path: write_modified_model(path, architecture="mmfanet", options={}), "is missing"),
    ],
)
def test_invalid_model_files_raise_specific_errors(write_file, message, tmp_path):
    write_file(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Segmenter.load(tmp_path / "model.safetensors", "torch")


@pytest.mark.slow
def test_damaged_or_unwritable_cache_does_not_change_labels(rgb_model, tmp_path, monkeypatch):
    def compute_labels():
        return Segmenter.load(rgb_model, "openvino")(render_frame().rgb).labels

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = compute_labels()
    (weights,) = tmp_path.rglob("*.bin")
    weights.write_bytes(bytes(weights.stat().st_size))
    np.testing.assert_array_equal(compute_labels(), expected)
    assert any(weights.read_bytes())
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    np.testing.assert_array_equal(compute_labels(), expected)


FULL_DISK_SCRIPT = """
import resource, sys
from spidermesh_ros import Segmenter
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
Segmenter.load(sys.argv[1], "openvino", blocking=False).warm_up()
"""


@pytest.mark.slow
def test_model_is_converted_in_memory_on_a_full_disk(rgb_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the limit would truncate .pyc files
    subprocess.run([sys.executable, "-c", FULL_DISK_SCRIPT, rgb_model], check=True)
    assert not any(tmp_path.rglob("checksum"))


def test_every_back_end_has_the_same_confidence_on_a_large_image(eager, float32_segmenter):
    frame = render_frame(3, (1080, 1920))[:2]
    assert (
        np.percentile(
            cv2.absdiff(float32_segmenter(*frame).confidence, eager(*frame).confidence), 99
        )
        <= 6
    )


def test_openvino_requests_are_warmed_up_to_prevent_deadlock():
    requests = Segmenter.load(device="cpu", input_size=SMALL, throughput=True).backend._idle
    assert all(requests.get().latency > 0 for _ in range(requests.qsize()))


def test_import_leaves_logging_warnings_and_environment_unchanged():
    program = (
        "import cv2, os, warnings; get_state = lambda: "
        "(cv2.utils.logging.getLogLevel(), dict(os.environ), str(warnings.filters).count('PIL')); "
        "before = get_state(); import spidermesh_ros.media.images, spidermesh_ros.media.video; "
        "assert get_state() == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env={})


NETWORK_AUDIT_SCRIPT = """
import sys
events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.getaddr", "os.fork",
                                                    "urllib")) and events.append(event))
from spidermesh_ros import Segmenter
Segmenter.load(sys.argv[1], "openvino").warm_up()
print(events, "torch" in sys.modules)
"""


@pytest.mark.slow
def test_start_sends_no_telemetry_and_cached_start_skips_torch(rgb_model, tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)  # OpenVINO disables its telemetry if CI is set
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = [sys.executable, "-c", NETWORK_AUDIT_SCRIPT, rgb_model]
    assert [subprocess.check_output(command, text=True) for _ in "12"] == [
        "[] True\n",
        "[] False\n",
    ]
    assert not (tmp_path / "intel").exists()


THREADED_DELETION_SCRIPT = """
import signal, sys, threading
from spidermesh_ros import Segmenter
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
segmenters = [Segmenter.load(sys.argv[1], "openvino")]
thread = threading.Thread(target=segmenters.clear)
thread.start()
thread.join()
signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.slow
def test_signal_handlers_run_after_another_thread_deletes_a_model(rgb_model):
    command = [sys.executable, "-c", THREADED_DELETION_SCRIPT, rgb_model]
    assert subprocess.check_output(command, text=True) == "handled\n"
