"""End-to-end training: bundled recipes, resuming, distributed runs and error handling."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trees import make_cityscapes, make_mfnet, make_pst900

from devtools.samples import SPIDERMESH, make_dataset, write_classes
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.media.images import read_image, write_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network
from spidermesh_training.engine.checkpoints import RunDirectory
from spidermesh_training.recipe import list_bundled_recipes, load_recipe

TINY_OVERRIDES = ["steps=2", "batch_size=2", "validations=1", "model.input_size=[96,128]"]
TINY_OVERRIDES += ["augment.crop=[64,96]", "model.pretrained=false"]
SHALLOW_MODEL = "model.architecture=spidermesh-18"  # the recipe is under test here, not the depth
BUNDLED_TEACHER = f"distill.model={DEFAULT_MODEL}"  # the large model needs a download

# For each recipe: its real dataset (if any), the generator of a substitute, and overrides.
RECIPE_DATA = {
    "adapt": (None, make_dataset, []),
    "add-classes": (None, make_pst900, []),
    "finetune": ("mfnet_subset", make_dataset, []),
    "spidermesh-lite-ablation": ("mfnet_subset", make_dataset, ["semi.hide_labels=0.3"]),
    "spidermesh-street": (None, make_dataset, ["mix=null", "augment.generated=0.5"]),
    "spidermesh-street-finish": (None, make_dataset, ["mix=null"]),
    "spidermesh-street-distill": (None, make_dataset, ["mix=null", BUNDLED_TEACHER]),
    "spidermesh-street-large": (None, make_dataset, ["mix=null"]),
    "spidermesh-mfnet": ("mfnet_native", make_mfnet, []),
    "spidermesh-mfnet-semi": ("mfnet_subset", make_mfnet, [SHALLOW_MODEL]),
    "spidermesh-pst900": (None, make_pst900, [SHALLOW_MODEL]),
    "mmfanet-camvid": ("camvid", make_dataset, []),
    "mmfanet-camvid-finish": ("camvid", make_dataset, []),
    "mmfanet-camvid-distill": ("camvid", make_dataset, ["distill.features=0"]),  # a download
    "mmfanet-camvid-paper": ("camvid", make_dataset, []),
    "mmfanet-cityscapes": (None, make_cityscapes, []),
}

RESNET_152_RECIPES = {"spidermesh-mfnet", "spidermesh-mfnet-semi", "spidermesh-pst900"}
VALIDATION_SPLITS = {"spidermesh-pst900": None, "add-classes": None}  # PST900 has no val


def build_arguments(data, out, *changes, recipe="spidermesh-lite-ablation"):
    return ["train", recipe, f"data={data}", f"out={out}", *TINY_OVERRIDES, *changes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in RESNET_152_RECIPES))
        for name in list_bundled_recipes()
    ],
)
def test_every_recipe_runs(recipe, cli, tmp_path, request):
    real, generate, changes = RECIPE_DATA[recipe]
    if recipe == "spidermesh-street-large":
        request.getfixturevalue("dinov2_weights")
    if real and os.environ.get("SPIDERMESH_TEST_DATA"):
        data = request.getfixturevalue("shared") / "data" / real
    else:
        data = generate(tmp_path / "data")
    cli(*build_arguments(data, tmp_path / "run", *changes, recipe=recipe))
    spec = ModelFile.open(tmp_path / "run/model.safetensors").spec
    assert spec.training["step"] == 2
    if own_terms := spec.training["recipe"]["model"]["terms"]:
        assert spec.terms.count(own_terms) == 1
    assert spec.scores.get("split") == VALIDATION_SPLITS.get(recipe, "val")
    shutil.rmtree(tmp_path / "run")


@pytest.mark.parametrize(("absent", "present"), [("thermal", "rgb"), ("rgb", "thermal")])
def test_absent_camera_keeps_batch_norm_statistics(absent, present, cli, dataset, tmp_path):
    for directory in dataset.glob(f"*/{absent}"):
        shutil.rmtree(directory)
    cli(*build_arguments(dataset, tmp_path / "run", recipe="finetune"))
    start, tuned = (
        dict(load_network(ModelFile.open(model)).named_buffers())
        for model in (DEFAULT_MODEL, tmp_path / "run/model.safetensors")
    )
    changed = {key.partition(".")[0] for key in start if not start[key].equal(tuned[key])}
    assert changed & {"rgb_encoder", "thermal_encoder"} == {f"{present}_encoder"}


def test_run_reduces_loss_and_logs_to_tensorboard(cli, dataset, tmp_path):
    cli(*build_arguments(dataset, tmp_path / "run", "steps=40", "validations=2", "batch_size=4"))
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    losses = [event.value for event in events.Scalars("loss/main")]
    assert sum(losses[-5:]) < 0.75 * sum(losses[:5])
    best = max(event.value for event in events.Scalars("validation/miou"))
    scores = ModelFile.open(tmp_path / "run/model.safetensors").spec.scores
    assert scores["miou"] == pytest.approx(best)
    assert events.Tags()["images"]


@pytest.mark.slow
def test_run_supports_time_limit_unlabelled_directory_and_bfloat16(dataset, tmp_path):
    extra = make_dataset(tmp_path / "extra", train=2, val=0, size=(120, 200)) / "train"
    changes = ["minutes=0.02", "steps=null", f"semi.unlabelled={extra}", "mixed_precision=bf16"]
    command = build_arguments(dataset, tmp_path / "run", *changes, "workers=1")
    assert "2 unlabelled" in subprocess.check_output([*SPIDERMESH, *command], text=True)
    assert torch.load(tmp_path / "run/checkpoint.pt")["position"]["seconds"] >= 1.2


def test_finetuning_may_change_the_classes(cli, dataset, tmp_path):
    names = ["ground", "person", "car", *"abcdefg"]
    write_classes(dataset, names)
    cli(*build_arguments(dataset, tmp_path / "run", "optimizer.rate=1e-9", recipe="finetune"))
    tuned = ModelFile.open(tmp_path / "run/model.safetensors")
    assert Segmenter.load(tuned.path, "torch").classes == names
    assert "MFNet" in tuned.spec.terms
    old = load_network(ModelFile.open(DEFAULT_MODEL)).classifier.weight
    torch.testing.assert_close(load_network(tuned).classifier.weight[[2, 1]], old[[1, 2]])


@pytest.mark.slow
def test_killed_run_resumes_to_identical_weights(dataset, tmp_path):
    def build_command(out):
        # MMFANet has dropout, whose random state must also be reproduced.
        changes = ["model.architecture=mmfanet", "steps=14", "checkpoint_seconds=0"]
        return [
            *SPIDERMESH,
            *build_arguments(dataset, tmp_path / out, *changes, "model.float16=false"),
        ]

    subprocess.run(build_command("uninterrupted"), check=True)
    with subprocess.Popen(build_command("killed")) as process:
        while not (tmp_path / "killed/checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.3)
        process.kill()
    assert 0 < torch.load(tmp_path / "killed/checkpoint.pt")["position"]["step"] < 14
    assert "Resuming" in subprocess.check_output(build_command("killed"), text=True)
    uninterrupted, killed = (
        load_file(tmp_path / out / "model.safetensors") for out in ("uninterrupted", "killed")
    )
    torch.testing.assert_close(killed, uninterrupted, rtol=0, atol=0)
    assert not list((tmp_path / "killed").glob(".partial*"))


@pytest.mark.slow
def test_distributed_validation_matches_single_process_evaluation(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    changes = ["batch_size=4", "steps=3", "semi.hide_labels=0.3"]
    command = build_arguments(dataset, tmp_path / "run", *changes, recipe="finetune")
    subprocess.run([*torchrun, "-m", "spidermesh_ros", *command], check=True, timeout=300)
    model = tmp_path / "run/model.safetensors"
    options = ["--model", model, "--backend=torch", "--no-signal-loss", "--out", tmp_path / "eval"]
    subprocess.run([*SPIDERMESH, "eval", dataset, *options], check=True)
    single = json.loads((tmp_path / "eval/metrics.json").read_text())
    distributed = ModelFile.open(model)
    assert single["frames"] == 3
    assert single["iou"]["car"] > 0
    for key in ("miou", "iou", "accuracy"):
        assert distributed.spec.scores[key] == single[key]


def test_directory_of_another_run_is_not_overwritten(cli, cli_error, dataset, tmp_path):
    out = tmp_path / "run"
    cli(*build_arguments(dataset, out))
    before = (out / "model.safetensors").read_bytes()
    assert "differs in seed" in cli_error(*build_arguments(dataset, out, "seed=1"))
    assert "not a run" in cli_error(*build_arguments(dataset, dataset))
    recipe = load_recipe("spidermesh-lite-ablation", build_arguments(dataset, out)[2:])
    with RunDirectory(recipe).lock_directory():
        assert "another process" in cli_error(*build_arguments(dataset, out))
    cli(*build_arguments(dataset, out))
    assert "other data" in cli_error(
        *build_arguments(make_dataset(tmp_path / "more", train=7), out)
    )
    replaced = shutil.copytree(dataset, tmp_path / "replaced")
    for path in replaced.glob("train/rgb/*"):
        write_image(path, read_image(path)[::-1].copy())
    assert "other data" in cli_error(*build_arguments(replaced, out))
    assert (out / "model.safetensors").read_bytes() == before


def test_nan_loss_stops_run_and_keeps_last_finite_checkpoint(cli_error, dataset, tmp_path):
    diverging = ["optimizer.name=sgd", "optimizer.rate=1e12", "steps=50", "checkpoint_seconds=0"]
    assert "NaN" in cli_error(*build_arguments(dataset, tmp_path / "run", *diverging))
    saved = torch.load(tmp_path / "run/checkpoint.pt")
    assert all(tensor.isfinite().all() for tensor in saved["learner"]["network"].values())


@pytest.mark.slow
def test_failed_tensorboard_write_is_one_line_error(dataset, tmp_path):
    # The event file reaches the size limit in mid-run, before any other large file is written.
    changes = ["steps=500", "checkpoint_seconds=1000"]
    result = subprocess.run(
        [*SPIDERMESH, *build_arguments(dataset, tmp_path / "run", *changes)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 1
    assert result.stderr == f"error: {tmp_path}/run/tensorboard: File too large\n"


def test_package_does_not_conflict_with_user_module_named_training(dataset, tmp_path):
    (tmp_path / "training.py").write_text("print('theirs')")
    command = [*SPIDERMESH, "train", "no-such-recipe"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, "finetune" in result.stderr) == ("", True)
    command = [sys.executable, "-I", "-c", "import training"]
    assert b"No module named" in subprocess.run(command, capture_output=True).stderr
