"""The architectures in the registry, the model file format, and the derived bundled model."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from devtools.samples import SMALL, render_frame
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.classes import MFNET, PST900
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.models.encoders import create_mit_b4
from spidermesh_ros.models.fusion import DTM, WeightedFusion
from spidermesh_ros.models.layers import resize_like
from spidermesh_ros.models.model_file import FOLDED_MODEL, FORMAT, ModelFile, validate_model_header
from spidermesh_ros.models.network_io import create_spec, load_network, save_model
from spidermesh_ros.models.registry import ARCHITECTURES, compute_network_cost, create_network

SIZE = (70, 100)
LARGE_ARCHITECTURES = {f"spidermesh-{size}" for size in (34, 50, 101, 152, "b4", "large")}
VARIANTS = [
    *(
        pytest.param(name, {}, marks=[pytest.mark.slow] * (name in LARGE_ARCHITECTURES))
        for name in ARCHITECTURES
    ),
    ("spidermesh-lite", {"fusion": "none", "skips": "none"}),
    ("spidermesh-lite", {"fusion": "sum", "skips": "own"}),
    ("spidermesh-18", {"fusion": "weighted", "skips": "other"}),
    ("mmfanet", {"cam": False, "sdm": "off"}),
    ("mmfanet", {"cam": False, "sdm": "concatenate"}),
    ("mmfanet", {"sdm": "off", "dilations": [1, 1, 1]}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_architecture_trains_saves_and_matches_across_back_ends(
    name, options, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # keeps bundled models in the shared cache
    torch.manual_seed(0)
    spec = create_spec(name, PST900, options).replace_fields(input_size=SIZE)
    network = create_network(name, len(PST900), options)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # so that one batch sets the statistics
    for parameter in network.parameters():
        if not parameter.any():  # a zero-initialized branch would hide errors
            torch.nn.init.normal_(parameter, std=0.05)
    frames = [
        render_frame(index, SIZE, daylight) for index, daylight in ((0, 1.0), (5, 0.0), (9, 0.5))
    ]
    rgb, thermal, _ = (torch.from_numpy(np.stack(images)) for images in zip(*frames, strict=True))

    prediction = network(*Normalize(spec.normalization)(rgb, thermal))
    heads = [h for h in (prediction.logits, prediction.auxiliary_logits) if h is not None]
    assert [head.shape for head in heads] == [(3, len(PST900), *SIZE)] * len(spec.heads)
    sum(head.square().mean() for head in heads).backward()
    without_gradient = [key for key, value in network.named_parameters() if value.grad is None]
    assert without_gradient == [key for key in network.state_dict() if key.startswith("dinov2.")]

    path = tmp_path / "model.safetensors"
    save_model(path, spec, network.state_dict())
    torch.testing.assert_close(
        load_network(ModelFile.open(path)).state_dict(), network.state_dict()
    )

    eager, fast = (
        Segmenter.load(path, backend, "cpu", precision="float32")(*frames[0][:2])
        for backend in ("eager", "openvino")
    )
    shutil.rmtree(tmp_path)
    assert len(np.unique(eager.labels)) > 1
    assert (eager.labels == fast.labels).mean() >= 0.999
    has_dtm = spec.options.get("fusion") == "dtm"
    assert (eager.demand_rgb is not None, fast.demand_thermal is not None) == (has_dtm, has_dtm)
    coarse, reference = (torch.tensor(each.get_network_logits())[None] for each in (fast, eager))
    resized = resize_like(coarse, reference, network.align_corners)
    torch.testing.assert_close(resized.softmax(1), reference.softmax(1), rtol=0, atol=1 / 255)
    confidence_error = eager.confidence.astype(int) - fast.confidence
    assert confidence_error.min() >= -1  # coarse interpolation can only lower the confidence
    assert confidence_error.mean() < 1
    for output in ["demand_rgb", "demand_thermal"] * has_dtm:
        np.testing.assert_allclose(
            getattr(fast, output).astype(int), getattr(eager, output), atol=1
        )


@pytest.mark.parametrize(
    ("name", "classes", "size", "parameters", "gmac"),
    [
        ("spidermesh-50", 9, (480, 640), 82_538_106, 168.2),
        ("spidermesh-101", 9, (480, 640), 120_522_362, 214.0),
        ("spidermesh-152", 9, (480, 640), 151_809_658, 259.8),
        ("mmfanet", 19, (768, 1536), 5_517_107, 61),
    ],
)
def test_network_cost_matches_the_papers(name, classes, size, parameters, gmac):
    assert compute_network_cost(name, classes, size) == (parameters, pytest.approx(gmac, rel=0.01))


def test_dtm_weights_by_receiver_map_and_weighted_fusion_by_sender_map():
    rgb, thermal, rgb_map, thermal_map = torch.tensor([1.0, 10, 0.5, 0.25])
    assert DTM(16).exchange_features(rgb, thermal, rgb_map, thermal_map)[:2] == (6, 10.25)
    weighted = WeightedFusion(16).exchange_features(rgb, thermal, rgb_map, thermal_map)
    assert weighted[:2] == (3.5, 10.5)


def test_invalid_name_error_lists_valid_names():
    with pytest.raises(UserError, match="spidermesh-lite"):
        create_network("spidermesh-51", 9)
    with pytest.raises(UserError, match="did you mean 'fusion'"):
        create_network("spidermesh-lite", 9, {"fuson": "sum"})
    with pytest.raises(UserError, match="'weighted' or 'dtm'"):
        create_network("spidermesh-lite", 9, {"fusion": "max"})


def create_mit_checkpoint():
    """Create a state with every key and shape of SegFormer's mit_b4.pth."""
    shapes, in_channels = {"head": (1000, 512)}, 3
    stages = zip((64, 128, 320, 512), (3, 8, 27, 3), (8, 4, 2, 1), strict=True)
    for stage, (width, depth, ratio) in enumerate(stages, start=1):
        patch = 7 if stage == 1 else 3
        shapes[f"patch_embed{stage}.proj"] = (width, in_channels, patch, patch)
        shapes[f"patch_embed{stage}.norm"] = shapes[f"norm{stage}"] = (width,)
        block = {"norm1": (width,), "norm2": (width,), "attn.kv": (2 * width, width)}
        block |= {"attn.q": (width, width), "attn.proj": (width, width)}
        block |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
        block["mlp.dwconv.dwconv"] = (4 * width, 1, 3, 3)
        if ratio > 1:
            block |= {"attn.sr": (width, width, ratio, ratio), "attn.norm": (width,)}
        shapes |= {f"block{stage}.{n}.{key}": s for n in range(depth) for key, s in block.items()}
        in_channels = width
    state = {}
    for index, (key, shape) in enumerate(shapes.items()):
        state[f"{key}.weight"] = torch.tensor(float(index)).expand(shape)
        state[f"{key}.bias"] = torch.zeros(shape[0])
    return state


def test_b4_loads_mit_weights_from_a_file_and_never_downloads_them(tmp_path):
    state = create_mit_checkpoint()
    torch.save(state, tmp_path / "mit_b4.pth")
    encoder = create_mit_b4(1, tmp_path / "mit_b4.pth")
    assert torch.equal(
        encoder.stages[2].blocks[26].attn.kv.weight, state["block3.26.attn.kv.weight"]
    )
    assert encoder.stages[0][0].proj.weight.shape == (64, 1, 7, 7)
    with pytest.raises(UserError, match="non-commercial"):
        create_mit_b4(3, True)


@pytest.mark.slow
def test_models_command_lists_architectures_and_bundled_models(cli):
    listing = cli("models")
    assert all(name in listing for name in (*ARCHITECTURES, "spidermesh-lite-mfnet", "82,538,106"))


def test_format_1_file_is_read_and_saved_in_the_current_format(tmp_path):
    spec, path = create_spec("spidermesh-lite", PST900), tmp_path / "model.safetensors"
    save_model(path, spec, {"weight": torch.ones(1)})
    format_2_keys = {"thermal": {"scale_8_bits", "equalize"}}
    values = spec.model_dump(mode="json", exclude=format_2_keys) | {"format": 1}
    checksum = ModelFile.open(path).weights_sha256
    save_file(load_file(path), path, {"spidermesh": json.dumps(values), "weights_sha256": checksum})
    old_spec = ModelFile.open(path).spec
    assert old_spec == spec.replace_fields(format=1)
    save_model(path, old_spec, {"weight": torch.ones(1)})
    assert ModelFile.open(path).spec == spec.replace_fields(format=FORMAT)


def test_folded_model_is_derived_from_the_default_file():
    folded, default = ModelFile.open(FOLDED_MODEL), ModelFile.open(DEFAULT_MODEL)
    assert not folded.path.exists()
    assert folded.weights_path == default.path
    assert (folded.spec.classes, folded.spec.options["folded_classes"]) == (MFNET, 5)
    assert folded.activations == default.activations
    # Stored recipes and benchmark processes identify the model by its path.
    assert ModelFile.open(str(folded.path)) == folded
    validate_model_header(FOLDED_MODEL)


def test_folded_model_keeps_its_classes_at_another_aspect_ratio():
    segmenter = Segmenter.load(FOLDED_MODEL, "torch", "cpu")
    result = segmenter(*render_frame(0, (90, 160))[:2])
    assert result._letterbox.canvas != segmenter.spec.input_size
    assert len(result.get_network_logits()) == len(MFNET)


def test_copy_of_folded_model_is_self_contained(tmp_path):
    folded, path = ModelFile.open(FOLDED_MODEL), tmp_path / f"{FOLDED_MODEL}.safetensors"
    with pytest.raises(UserError, match="neither a file"):
        ModelFile.open(path)
    folded.save_copy(path)
    copy = ModelFile.open(path)
    assert (copy.weights_path, copy.spec) == (path, folded.spec)
    assert copy.activations == folded.activations
    logits, expected = (
        Segmenter.load(file, "eager", "cpu", SMALL)(*render_frame()[:2]).get_network_logits()
        for file in (copy, folded)
    )
    np.testing.assert_array_equal(logits, expected)
