"""`spidermesh import`: conversion of published checkpoints to model files."""

import os
import runpy
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from devtools.node_harness import QUICK
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.checkpoints import read_checkpoint, select_submodule
from spidermesh_ros.models.model_file import UNIT_RANGE, ModelFile
from spidermesh_ros.models.network_io import load_network


@pytest.fixture(scope="module")
def probe(shared):
    return runpy.run_path(shared / "reference/probe.py")


@pytest.fixture
def mmfanet(probe):
    return probe["state_dict"]("mmfanet")


@pytest.fixture
def create_command(tmp_path):
    """A function that saves a checkpoint and returns the command that imports it."""

    def save_checkpoint(stored, classes="cityscapes", **save_options):
        torch.save(stored, path := tmp_path / "published.pth", **save_options)
        return "import", path, "--classes", classes, "--out", tmp_path / "m.st"

    yield save_checkpoint
    for path in tmp_path.glob("*.*"):  # up to a gigabyte
        path.unlink()


@pytest.mark.parametrize("name", ["spidermesh50", "spidermesh101", "spidermesh152", "mmfanet"])
@pytest.mark.slow
def test_imported_network_matches_the_reference_outputs(name, probe, shared, create_command, cli):
    command = create_command(
        probe["state_dict"](name), "cityscapes" if name == "mmfanet" else "mfnet"
    )
    cli(*command)
    file = ModelFile.open(command[-1])
    assert file.spec.architecture.replace("-", "") == name
    network = load_network(file)
    expected = dict(np.load(shared / f"reference/{name}.expected.npz"))
    compared = set()
    for size in {key.partition("/")[0] for key in expected}:
        image = probe["image"](3 if name == "mmfanet" else 4, *map(int, size.split("x")))
        with torch.inference_mode():
            prediction = network(image[:, :3], image[:, 3:])
        actual = {"main": prediction.logits[0, :, ::5, ::5]}
        if prediction.auxiliary_logits is not None:
            actual["aux"] = prediction.auxiliary_logits[0, :, ::5, ::5]
        for camera in ("demand_rgb", "demand_thermal"):
            actual |= {f"{camera}{n}": gate for n, gate in enumerate(getattr(prediction, camera))}
        for part, tensor in actual.items():
            if (reference := expected.get(f"{size}/{part}")) is not None:
                error = np.abs(tensor.numpy().reshape(reference.shape) - reference).max()
                assert error <= 1e-4 * np.abs(reference).max(), (size, part)
                compared.add(f"{size}/{part}")
    assert compared == {key for key in expected if any(p in key for p in ("main", "aux", "demand"))}


@pytest.mark.parametrize("zipped", [True, False])
def test_wrapped_cuda_checkpoint_with_numpy_scores_is_imported(
    zipped, mmfanet, create_command, cli, monkeypatch
):
    stored = {
        "state_dict": {f"module.{key}": value for key, value in mmfanet.items()},
        "best_pred": np.float64(0.79),
        "iou": np.arange(3.0),
        "optimizer": {"state": {}, "param_groups": [{"lr": 0.1}]},
    }
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        command = create_command(stored, _use_new_zipfile_serialization=zipped)
    assert b"cuda:0" in command[1].read_bytes()
    cli(*command)
    file = ModelFile.open(command[-1])
    assert (file.spec.input_size, file.spec.thermal) == ((768, 1536), None)
    assert torch.equal(load_network(file).classifier.bias, mmfanet["decoder.last_conv.7.bias"])


def test_legacy_checkpoint_preserves_every_value(tmp_path):
    grid = torch.arange(24.0).view(4, 6)
    state = OrderedDict(full=torch.nn.Parameter(grid), transposed=grid[1:, ::2].T, half=grid.half())
    state.update(count=torch.tensor(7), none=torch.zeros(0))
    state._metadata = {"": {"version": 1}}
    torch.save(state, path := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(path), dict(state), rtol=0, atol=0)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="truncated"):
            read_checkpoint(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(zipped, tmp_path, create_command, cli_error):
    class CodePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    command = create_command(
        {"state_dict": {}, "extra": CodePayload()}, _use_new_zipfile_serialization=zipped
    )
    assert "pickled code" in cli_error(*command)
    assert not (tmp_path / "ran").exists()


def test_invalid_checkpoints_raise_specific_errors(mmfanet, create_command, cli_error):
    key = "psa3.0.convs.2.weight"
    incomplete = {name: value for name, value in mmfanet.items() if name != key}
    assert f"'{key}' is missing" in cli_error(*create_command(incomplete))
    assert "'extra' is not expected" in cli_error(
        *create_command(mmfanet | {"extra": torch.ones(1)})
    )
    assert f"'{key}' has shape (2,)" in cli_error(*create_command(mmfanet | {key: torch.ones(2)}))
    assert "NaN" in cli_error(*create_command(mmfanet | {key: mmfanet[key] * torch.nan}))
    assert "has 19 classes" in cli_error(*create_command(mmfanet, "camvid"))
    assert "cityscapes" in cli_error(*create_command(mmfanet, "citiscapes"))
    command = create_command(mmfanet)
    os.truncate(command[1], 1_000_000)
    assert "truncated" in cli_error(*command)
    assert not command[-1].exists()


def test_unknown_network_and_existing_output_are_rejected(create_command, cli_error):
    command = create_command({"fc.weight": torch.ones(1)})
    assert "not a published checkpoint" in cli_error(*command)
    command[-1].write_text("mine")
    assert "exists" in cli_error(*command)
    assert command[-1].read_text() == "mine"


@pytest.mark.slow
def test_pst900_weights_get_their_size_and_inpainting(probe, create_command, cli):
    state = probe["state_dict"]("spidermesh50")
    state |= {key: value[:5] for key, value in state.items() if key.startswith("classifier")}
    command = create_command(state, "pst900")
    cli(*command)
    spec = ModelFile.open(command[-1]).spec
    assert (spec.input_size, spec.normalization) == ((720, 1280), UNIT_RANGE)
    with_holes = np.full((40, 40), 80, np.uint8)
    with_holes[10:14, 10:14] = 0
    assert spec.thermal.to_uint8(with_holes).min() > 70


@pytest.mark.parametrize(
    ("name", "classes"), [("spidermesh50", "mfnet"), ("mmfanet", "cityscapes")]
)
@pytest.mark.slow
def test_imported_model_publishes_labels(name, classes, probe, create_command, cli, harness):
    command = create_command(probe["state_dict"](name), classes)
    cli(*command)
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.create_camera("rgb")
    if name != "mmfanet":
        harness.create_camera("thermal")
    harness.start_node(model=command[-1])
    harness.play_frames(until=lambda: labels and harness.report["message"] in ("fused", "rgb_only"))
    assert (labels[0].height, labels[0].width) == (QUICK["input_height"], QUICK["input_width"])
    assert max(labels[0].data) < (19 if name == "mmfanet" else 9)


def create_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2))


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


ZEROS = {key: tensor * 0 for key, tensor in create_network().state_dict().items()}
CHECKPOINT_WRITERS = {
    "tutorial": lambda state: {"model_state_dict": state, "loss": torch.tensor(0.5), "epoch": 3},
    "timm": lambda state: {"state_dict_ema": ZEROS, "state_dict": state, "args": Namespace(a=1)},
    "torchvision": lambda state: {"model_ema": add_prefix("module.", ZEROS), "model": state},
    "lightning": lambda state: {
        "state_dict": add_prefix("net.", state) | {"criterion.weight": torch.ones(2)},
        "hyper_parameters": UserDict(root=Path("data"), activation=torch.nn.functional.relu),
        "optimizer_states": [{"state": {0: {"step": torch.ones(1)}}}],
    },
    "compiled": lambda state: add_prefix("_orig_mod.module.", state),
    "averaged": lambda state: add_prefix("module.", state) | {"n_averaged": torch.tensor(2)},
    "nested": lambda state: {
        "state": {"model": state},
        "history": defaultdict(list, a=[np.ones(2)]),
    },
    "tuple": lambda state: (state, 7),
    "whole module": lambda _: {"model": torch.nn.DataParallel(create_network())},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("tool", CHECKPOINT_WRITERS)
def test_weights_are_found_in_any_wrapper(tool, zipped, tmp_path):
    expected, path = dict(create_network().state_dict()), tmp_path / "last.ckpt"
    torch.save(CHECKPOINT_WRITERS[tool](expected), path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(select_submodule(read_checkpoint(path), expected), expected)


def test_key_selects_the_moving_average_in_a_checkpoint_directory(tmp_path):
    stored = CHECKPOINT_WRITERS["timm"](create_network().state_dict())
    torch.save(stored, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(read_checkpoint(tmp_path, "state_dict_ema"), ZEROS)
    with pytest.raises(UserError, match="choose from state_dict_ema, state_dict"):
        read_checkpoint(tmp_path, "ema")
