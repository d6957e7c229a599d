"""The commands that need ROS: `node`, `play`, `demo` and `doctor`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.cli import options

_STREET_SECONDS = 15


def run_node_command(context: typer.Context) -> None:
    """Run the segmentation node. Parameters and remappings go after --ros-args."""
    arguments = options.get_ros_arguments(context)
    from spidermesh_ros.ros.node import run_node

    run_node(arguments)


def run_play(
    context: typer.Context,
    data: options.Data = None,
    split: options.Split = None,
    rate: options.Rate = 10,
    listeners: Annotated[int, typer.Option(min=0, help="Wait for this many subscribers.")] = 1,
) -> None:
    """Publish camera topics from the synthetic street or a data set."""
    arguments = options.get_ros_arguments(context)
    from spidermesh_ros.demo.player import Player
    from spidermesh_ros.ros.session import open_ros_session
    from spidermesh_ros.utils.parallel import prefetch_map

    dataset, samples = None, []
    if data:
        from spidermesh_training.data.layouts import open_dataset

        dataset = open_dataset(data)
        samples = dataset.get_samples(split)
    with open_ros_session(arguments) as session:
        player = Player(session, rate)
        player.wait_for_subscribers(listeners)
        if dataset:
            frames = prefetch_map(lambda s: (s.name, dataset.read_frame(s)), samples, threads=1)
            player.play_frames(frames)
        else:
            player.play_street()
        player.destroy_node()


def run_demo_command(
    data: options.Data = None,
    split: options.Split = None,
    seconds: Annotated[
        float | None, typer.Option(min=1, help="Duration; by default 15 s, or the entire split.")
    ] = None,
    out: options.Out = Path("demo_out"),
    model: options.Model = DEFAULT_MODEL,
    backend: options.Backend = "auto",
    rate: options.Rate = 10,
) -> None:
    """Play frames through the node over ROS 2 topics; write a mosaic image and a video."""
    from spidermesh_ros.demo.recording import MOSAIC_FILENAME, VIDEO_FILENAME, Recording
    from spidermesh_ros.demo.runner import run_demo
    from spidermesh_ros.inference.backends.base import BackendOptions
    from spidermesh_ros.models.model_file import ModelFile
    from spidermesh_ros.synthetic.canvas import CAMERA_POSE
    from spidermesh_ros.utils.output_directory import replace_outputs

    BackendOptions(backend)
    classes, scorer = ModelFile.open(model).spec.classes, None
    if data:
        from spidermesh_training.evaluation.scoring import LiveScorer

        scorer = LiveScorer.from_dataset(data, split, classes)
    limit = seconds or (math.inf if data else _STREET_SECONDS)
    with replace_outputs(out, "demo", [MOSAIC_FILENAME, VIDEO_FILENAME]) as staging:
        recording = Recording(staging, rate)
        run_demo(
            {"model": model, "backend": backend, "camera_pose": "" if data else CAMERA_POSE},
            {"rate": rate, "data": data, "split": split},
            recording,
            on_truth=scorer.add_frame if scorer else None,
            should_stop=lambda: recording.duration >= limit or bool(scorer and scorer.is_complete),
        )
        if not recording.arrival_times:
            raise typer.Abort
    print(recording.format_summary())
    if scorer:
        print(scorer.format_summary())
    print(f"Wrote {out / MOSAIC_FILENAME} and {out / VIDEO_FILENAME}")


def run_doctor(
    seconds: Annotated[float, typer.Option(min=1, help="Monitoring duration.")] = 4,
) -> None:
    """Diagnose why a running node publishes no output, and suggest fixes."""
    from spidermesh_ros.tools.doctor import diagnose_nodes

    lines, healthy = diagnose_nodes(seconds)
    print("\n".join(lines))
    raise typer.Exit(0 if healthy else 1)
