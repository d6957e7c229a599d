"""The commands `train`, `eval`, `teach` and `adapt`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spidermesh_ros.cli import options
from spidermesh_ros.cli.node_settings import CAMERA, NETWORK, PAIRING, SCALING, add_setting_options
from spidermesh_ros.cli.options import Bfloat16, Classes, Map, Teacher
from spidermesh_ros.cli.tables import format_percent, print_table
from spidermesh_ros.errors import UserError
from spidermesh_ros.settings import Settings


def run_train(
    recipe: Annotated[str, typer.Argument(help="A bundled recipe's name, or a YAML file.")],
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Recipe overrides, such as data=DIR out=DIR."
        ),
    ] = None,
    class_map: Map = None,
) -> None:
    """Train a model, or resume an interrupted run. The result is OUT/model.safetensors."""
    from spidermesh_training.data.class_map import parse_map
    from spidermesh_training.recipe import load_recipe

    config = load_recipe(recipe, changes or ())
    config = config.model_copy(update={"map": config.map | dict(parse_map(class_map))})
    from spidermesh_training.engine import loop

    loop.train_model(config)


@add_setting_options(
    *NETWORK, *SCALING, "drivable_classes", "free_threshold", "object_classes", "min_score"
)
def run_eval(
    settings: Settings,
    data: Annotated[Path, typer.Argument(help="The data set directory.")],
    out: options.Out,
    split: options.Split = None,
    class_map: Map = None,
    model_labelled: Annotated[
        bool, typer.Option("--model-labelled", help="Evaluate against pseudo-labels.")
    ] = False,
    signal_loss: Annotated[
        bool, typer.Option(help="Also score each camera and head alone.")
    ] = True,
    cityscapes_ids: Annotated[
        bool, typer.Option("--cityscapes-ids", help="Write predictions for the test server.")
    ] = False,
    predictions: Annotated[
        Path | None, typer.Option(help="Score the label images in this directory, not a model.")
    ] = None,
    prediction_classes: Annotated[
        str | None,
        typer.Option(
            help="Their classes: a model, a benchmark or a class file; by default DATA's."
        ),
    ] = None,
) -> None:
    """Evaluate a model on a data set; write metrics.json and report.html."""
    from spidermesh_training.data.class_map import parse_map
    from spidermesh_training.data.layouts import open_dataset
    from spidermesh_training.evaluation.evaluate import (
        CITYSCAPES_DIRECTORY,
        REPORT_FILENAME,
        evaluate_masks,
        evaluate_model,
    )
    from spidermesh_training.evaluation.predicted_masks import find_prediction_classes

    dataset = open_dataset(data, model_labelled)
    split = split or dataset.scoring_split
    pairs, metrics = parse_map(class_map), None
    if predictions is None and prediction_classes is None:
        metrics = evaluate_model(dataset, split, settings, pairs, signal_loss, cityscapes_ids, out)
    elif predictions is None or cityscapes_ids:
        raise UserError("--prediction-classes needs --predictions, and --cityscapes-ids a model")
    else:
        classes = (
            find_prediction_classes(prediction_classes) if prediction_classes else dataset.file
        )
        metrics = evaluate_masks(
            dataset, split, predictions, classes, pairs, settings.geometry, out
        )
    if cityscapes_ids:
        print(
            f"Wrote {len(dataset.get_samples(split))} predictions to {out / CITYSCAPES_DIRECTORY}"
        )
    if metrics:
        _print_metrics(metrics)
        labels = "model-labelled " if "model_labelled_by" in metrics else ""
        score = "Scored" if metrics["miou"] is None else f"mIoU {metrics['miou']:.2f}"
        print(f"{score} on {metrics['frames']} {labels}{split} frames; see {out / REPORT_FILENAME}")


def _print_metrics(metrics: dict[str, Any]) -> None:
    if metrics["miou"] is not None:
        rows = [(name, format_percent(iou)) for name, iou in metrics["iou"].items()]
        print_table(("Class", "IoU"), rows, numbers=range(1, 2))
    if objects := metrics.get("objects"):
        object_rows = [(name, *map(format_percent, o.values())) for name, o in objects.items()]
        print_table(("Objects", "Precision %", "Recall %", "F1"), object_rows, numbers=range(1, 4))
    if boxes := metrics.get("boxes"):
        box_rows = [
            (name, str(box["count"]), format_percent(box["found"]), format_percent(box["inside"]))
            for name, box in boxes.items()
        ]
        print_table(("Class", "Boxes", "Found %", "Inside %"), box_rows, numbers=range(1, 4))
    free_space = metrics.get("free_space", {})
    if (detected := free_space.get("obstacles_detected")) is not None:
        print(f"{detected:.1f}% of {free_space['obstacle_count']} obstacles break the free space")
    if (blocked := free_space.get("ground_blocked")) is not None:
        print(f"{blocked:.1f}% of drivable ground is not free space")
    for group, percentage in metrics.get("called_drivable", {}).items():
        if percentage is not None:
            print(f"{percentage:.1f}% of {group} pixels were called drivable")


def run_teach(
    directories: Annotated[
        list[Path],
        typer.Argument(
            help="Image directories or data sets. If the first has masks, it trains a DINOv2 head."
        ),
    ],
    out: options.Out,
    teacher: Teacher = None,
    model: Annotated[str | None, typer.Option(help="A model to use as the teacher.")] = None,
    detect: Annotated[
        bool | None,
        typer.Option(help="Detect people, cars and bikes; the default without another teacher."),
    ] = None,
    classes: Classes = None,
    class_map: Map = None,
    backbone: Annotated[str, typer.Option(help="DINOv2's size: small or base.")] = "small",
    steps: Annotated[int, typer.Option(min=1, help="DINOv2 head training steps.")] = 1000,
    bfloat16: Bfloat16 = False,
    device: options.Device = "auto",
) -> None:
    """Create pseudo-labels with large teacher models. An interrupted run resumes."""
    from spidermesh_training.data.class_map import parse_map
    from spidermesh_training.engine.pretrained import create_runtime
    from spidermesh_training.labelling.pseudo_labels import PREVIEW_FILENAME
    from spidermesh_training.labelling.teach import PseudoLabelConfig, create_pseudo_labels

    pairs = parse_map(class_map)
    labelling = PseudoLabelConfig(model, teacher, detect, classes, pairs, backbone, steps)
    if count := create_pseudo_labels(directories, labelling, create_runtime(device, bfloat16), out):
        print(f"Wrote {count} model-labelled frames to {out}; look at {out / PREVIEW_FILENAME}")


@add_setting_options("model", "device", "registration", *CAMERA, *SCALING, *PAIRING, "watch")
def run_adapt(
    settings: Settings,
    sources: Annotated[list[Path], typer.Argument(help="Bags or image directories.")],
    out: options.Out,
    rgb: options.RgbTopic = None,
    thermal: options.ThermalTopic = None,
    teacher: Teacher = None,
    classes: Classes = None,
    class_map: Map = None,
    frames: Annotated[int, typer.Option(min=5, help="Maximum frames to pseudo-label.")] = 300,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe `adapt`."),
    ] = None,
    bfloat16: Bfloat16 = False,
) -> None:
    """Adapt a model to unlabelled bags or image directories.

    Writes OUT/model.safetensors and a report. An interrupted run resumes.
    """
    from spidermesh_training.adapt import (
        MODEL_FILENAME,
        REPORT_FILENAME,
        AdaptationConfig,
        adapt_model,
    )
    from spidermesh_training.data.class_map import parse_map
    from spidermesh_training.engine.pretrained import create_runtime
    from spidermesh_training.labelling.teach import PseudoLabelConfig

    labelling = PseudoLabelConfig(None, teacher, True, classes, parse_map(class_map))
    job = AdaptationConfig(sources, rgb, thermal, settings, labelling, frames, changes or ())
    metrics = adapt_model(job, create_runtime(settings.device, bfloat16), out)
    before, after = metrics["before"]["iou"], metrics["after"]["iou"]
    rows = [
        (name, format_percent(iou), format_percent(after[name]))
        for name, iou in before.items()
        if iou is not None
    ]
    print(f"IoU on {metrics['frames']} held-out frames, against model-labelled masks:")
    print_table(("Class", "Before", "After"), rows, numbers=range(1, 3))
    outcome = (
        "the adapted model" if metrics["improved"] else "the start model, since it is no worse"
    )
    print(f"{out / MODEL_FILENAME} is {outcome}; see {out / REPORT_FILENAME}")
