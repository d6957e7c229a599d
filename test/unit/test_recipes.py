"""Recipes: their schedules, overrides, errors and migrations."""

import pytest
from batches import load_test_recipe

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.engine.initialization import ModelInitializer
from spidermesh_training.engine.optimizers import Schedule, TrainingState
from spidermesh_training.recipe import list_bundled_recipes


def test_schedules_match_papers():
    spidermesh = Schedule(load_test_recipe("spidermesh-mfnet"), frame_count=600)
    assert spidermesh.get_learning_rate(TrainingState(step=250)) == pytest.approx(0.01 * 0.99**2)
    assert spidermesh.get_progress(TrainingState(step=20_000)) == 1
    mmfanet = Schedule(load_test_recipe("mmfanet-camvid-paper"), frame_count=100)
    assert mmfanet.get_learning_rate(TrainingState(step=2000)) == pytest.approx(0.025 * 0.5**0.9)
    timed = Schedule(load_test_recipe("finetune", "minutes=2"), frame_count=100)
    assert timed.get_progress(TrainingState(step=5, seconds=30)) == 0.25


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("epohcs=3", "did you mean 'epochs'"),
        ("optimizer.rtae=1", "did you mean 'rate'"),
        ("m_cutout=1", "did you mean 'augment.m_cutout'"),
        ("augment.flip=2", "augment.flip"),
        ("optimizer.rate=0,01", "0,01"),
        ("model={architecture: mmfanet, start_from: a}", "either architecture or start_from"),
        ("data=", "data=DIR"),
        ("steps", "key=value"),
        ("trackers=comet", "wandb"),
        ("distill.narrow_labels=0.3", "requires distill.model"),
    ],
)
def test_invalid_recipe_error_names_cause(change, cause):
    with pytest.raises(UserError, match=cause):
        load_test_recipe("finetune", change)


@pytest.mark.parametrize("name", ["spidermesh-street", "spidermesh-street-finish"])
def test_street_recipes_keep_street_classes_on_nine_class_data(name, dataset):
    spec = ModelInitializer(load_test_recipe(name), open_dataset(dataset)).spec
    bundled = ModelFile.open("spidermesh-street").spec
    assert (spec.classes, spec.options) == (bundled.classes, bundled.options)


def test_architecture_override_replaces_the_recipes_start_model():
    model = load_test_recipe("finetune", "model.architecture=mmfanet").model
    assert (model.architecture, model.start_from) == ("mmfanet", None)


def test_overrides_parse_numbers_lists_and_paths():
    changed = load_test_recipe(
        "finetune", "optimizer.rate=1e-4", "augment.crop=[64, 96]", "out=2024: a #1"
    )
    assert (changed.optimizer.rate, changed.augment.crop) == (1e-4, (64, 96))
    assert changed.out.name == "2024: a #1"


@pytest.mark.parametrize(("value", "warning_count"), [("0", 0), ("0.0", 0), ("0.25", 3)])
def test_removed_augment_keys_are_dropped_with_warning_if_nonzero(
    value, warning_count, tmp_path, caplog
):
    keys = "".join(f"  thermal_{name}: {value}\n" for name in ("agc", "counts", "blur"))
    text = list_bundled_recipes()["finetune"].read_text()
    (tmp_path / "old.yaml").write_text(text.replace("augment:\n", f"augment:\n{keys}"))
    assert load_test_recipe(str(tmp_path / "old.yaml")) == load_test_recipe("finetune")
    assert len(caplog.messages) == warning_count
    assert all("old.yaml: ignoring augment.thermal_" in line for line in caplog.messages)


def test_removed_recipe_name_loads_replacement_with_warning(caplog):
    loaded = load_test_recipe("spidermesh-lite-mfnet", "augment.generated=0")
    assert (loaded.mix, loaded.model.classes, loaded.augment.generated) == ({}, None, 0)
    assert (loaded.model.pretrained, loaded.model.start_from) == (True, None)
    assert "using `spidermesh-street mix=null" in caplog.text
