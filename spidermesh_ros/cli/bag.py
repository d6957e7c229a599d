"""The `spidermesh bag` commands."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from spidermesh_ros.cli import options
from spidermesh_ros.cli.node_settings import (
    CAMERA,
    GEOMETRY,
    MODEL,
    PAIRING,
    SCALING,
    add_setting_options,
)
from spidermesh_ros.cli.options import Map, Teacher
from spidermesh_ros.cli.tables import append_skipped_counts, print_table
from spidermesh_ros.sensors.frames import CAMERAS
from spidermesh_ros.settings import Settings

_LOGGER = logging.getLogger(__name__)

app = typer.Typer(help="Work with recorded bags. No ROS is needed.", rich_markup_mode=None)

BagPath = Annotated[
    Path, typer.Argument(metavar="BAG", help="A bag's directory, or one of its files.")
]
_OUTCOMES = {
    "imported": "imported",
    "known": "were there already",
    "model-labelled": "left out: still the model's mask (--accept-untouched takes them)",
    "blank": "left out: nothing is drawn on them (--accept-untouched takes them)",
    "different": "left out: they have another label already (--replace takes them)",
}


@app.command("info")
def run_info(path: BagPath) -> None:
    """List a bag's image topics, and those detected as the RGB and the thermal camera."""
    from spidermesh_ros.bags.reader import open_bag
    from spidermesh_ros.bags.topics import (
        describe_stamp_lag,
        describe_topic,
        find_candidate_topics,
        find_video_streams,
    )

    with open_bag(path) as bag:
        topics = {name: describe_topic(bag, name) for name in bag.image_topics}
        streams = find_video_streams(bag)
    print(f"{bag.duration:.1f} s, {len(bag.types)} topics, {len(topics)} of them with images")
    rows = [
        (
            t.name,
            str(t.count),
            t.encoding,
            t.size,
            f"{t.rate:.1f}",
            _format_lag(t.stamp_lag),
            t.inferred_camera,
        )
        for t in topics.values()
    ]
    if rows:
        headings = "Topic", "Frames", "Encoding", "Size", "Hz", "Stamp lag", "Looks like"
        print_table(headings, rows, numbers=range(1, 6))
    for name, reason in streams.items():
        print(f"{name} {reason}")
    candidates = [find_candidate_topics(list(topics.values()), camera) for camera in CAMERAS]
    for camera, names in zip(CAMERAS, candidates, strict=True):
        print(f"--{camera} {names[0]}" if len(names) == 1 else f"--{camera} must be given")
    if all(len(names) == 1 for names in candidates):
        rgb, thermal = (topics[names[0]].stamp_lag for names in candidates)
        if rgb is not None and thermal is not None:
            print(describe_stamp_lag(rgb, thermal))


def _format_lag(seconds: float | None) -> str:
    return "no stamps" if seconds is None else f"{seconds:.3f} s".replace("-0.000", "0.000")


@app.command("extract")
@add_setting_options(*MODEL, *CAMERA, *SCALING, *PAIRING, "watch")
def run_extract(
    settings: Settings,
    paths: Annotated[list[Path], typer.Argument(metavar="BAG...", help="One bag or several.")],
    out: Annotated[Path, typer.Option(help="The data set, new or from an earlier run.")],
    rgb: options.RgbTopic = None,
    thermal: options.ThermalTopic = None,
    keep_all: Annotated[bool, typer.Option("--all", help="Keep every pair.")] = False,
    select: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Choose N frames to label.")
    ] = None,
    prelabel: Annotated[
        bool, typer.Option("--prelabel", help="Write the model's masks for CVAT.")
    ] = False,
    classes: Annotated[
        str | None, typer.Option(help="A data set's name or a class file; by default the model's.")
    ] = None,
    teacher: Teacher = None,
    class_map: Map = None,
) -> None:
    """Convert bags to a data set of synchronised, registered, lossless pairs."""
    from spidermesh_ros.bags.topics import CameraTopics
    from spidermesh_training.data.class_map import parse_map
    from spidermesh_training.labelling import frame_selection
    from spidermesh_training.labelling.annotations import cvat
    from spidermesh_training.labelling.extract import extract_bags

    topics = CameraTopics(rgb, thermal)
    data, extractions = extract_bags(paths, topics, settings, classes, keep_all, out)
    for extraction in extractions:
        summary = f"{extraction.bag}: {extraction.pair_count} pairs"
        print(append_skipped_counts(summary, extraction.skipped_summary))
        for warning in extraction.camera_errors:
            _LOGGER.warning(f"{extraction.bag}: {warning}")
    if select or prelabel:
        model = data.load_labeller(settings, teacher)
        if select:
            sources = {extraction.source for extraction in extractions}
            frame_selection.select_frames_to_label(data, sources, select, model)
        if prelabel:
            count = cvat.write_prelabels(data, model, parse_map(class_map))
            print(f"Wrote {count} model-labelled masks and their images to {out / 'cvat'}")
    print(f"{out} holds {data.format_summary()}")


@app.command("import-labels")
def run_import_labels(
    archive: Annotated[
        Path,
        typer.Argument(help="CVAT's 'Segmentation mask 1.1', labelme's directory, or COCO's JSON."),
    ],
    into: Annotated[Path, typer.Option(help="The data set that `bag extract` wrote.")],
    accept_untouched: Annotated[
        bool, typer.Option("--accept-untouched", help="Also import blank or unchanged masks.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite existing labels.")] = False,
) -> None:
    """Import the masks from a labelling tool as a data set's labels."""
    from spidermesh_training.labelling.annotations.label_import import import_labels
    from spidermesh_training.labelling.manifest import ExtractedDataset

    outcomes = import_labels(archive, ExtractedDataset(into), accept_untouched, replace)
    for outcome, description in _OUTCOMES.items():
        if outcomes[outcome] or outcome == "imported":
            print(f"{outcomes[outcome]} {description}")


@app.command("segment")
@add_setting_options(*MODEL, *CAMERA, *SCALING, *PAIRING, "watch", *GEOMETRY)
def run_segment(
    settings: Settings,
    path: BagPath,
    out: Annotated[Path, typer.Option(help="A new bag (directory, .mcap or .db3) or .mp4 video.")],
    rgb: options.RgbTopic = None,
    thermal: options.ThermalTopic = None,
    outputs: options.Outputs = options.DEFAULT_OUTPUTS,
    camera_info: Annotated[
        str | None, typer.Option(help="The RGB camera's, if it is not beside the image's topic.")
    ] = None,
    lidar: Annotated[str | None, typer.Option(help="The lidar's topic, or 'none'.")] = None,
    depth: Annotated[
        str | None, typer.Option(help="A depth topic that is registered to RGB, or 'none'.")
    ] = None,
    tf: Annotated[str | None, typer.Option(help="This robot's TF topic, or 'none'.")] = None,
) -> None:
    """Write what the node would have published.

    Beside the images, --outputs takes scan, collision_scan, tracks, markers, detections,
    detections_3d, lidar_points and points.
    """
    from spidermesh_ros.bags.segment import segment_bag
    from spidermesh_ros.bags.sensor_topics import SensorTopics
    from spidermesh_ros.bags.topics import CameraTopics

    cameras, sensors = CameraTopics(rgb, thermal), SensorTopics(camera_info, lidar, depth, tf)
    mode_counts, replay = segment_bag(path, cameras, sensors, settings, outputs, out)
    if replay.rig.uses_thermal and not mode_counts["fused"]:
        _LOGGER.warning(f"nothing was fused: {replay.explain_unpaired_frames()}")
    else:
        for warning in replay.camera_errors.values():
            _LOGGER.warning(warning)
    counts = ", ".join(f"{count} {mode}" for mode, count in mode_counts.items())
    print(append_skipped_counts(f"Wrote {out}: {counts}", replay.describe_drops()))
