"""The commands `predict`, `models`, `import`, `export` and `bench`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.cli import options
from spidermesh_ros.cli.node_settings import CAMERA, MODEL, SCALING, add_setting_options
from spidermesh_ros.cli.tables import print_table
from spidermesh_ros.errors import UserError
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.output_directory import reject_existing_paths, replace_output_file
from spidermesh_ros.utils.sampling import sample_evenly

if TYPE_CHECKING:
    from spidermesh_ros.models.model_file import ModelFile, ModelSpec


@add_setting_options(*MODEL, *CAMERA, *SCALING, "thermal_offset")
def run_predict(
    settings: Settings,
    rgb: Annotated[str, typer.Argument(help="An image, a directory or a video; - for none.")],
    out: options.Out,
    thermal: Annotated[Path | None, typer.Argument(help="The matching thermal input.")] = None,
    outputs: options.Outputs = options.DEFAULT_OUTPUTS,
    jpeg: Annotated[
        bool, typer.Option("--jpeg", help="Write the colour outputs as JPEG, which is faster.")
    ] = False,
) -> None:
    """Segment image files, directories or videos."""
    from spidermesh_ros.tools.predict import open_source, write_predictions

    source = open_source(None if rgb == "-" else Path(rgb), thermal, settings.thermal_offset)
    count = write_predictions(source, settings, outputs, out, jpeg)
    print(f"Wrote the results of {count} {'frame' if count == 1 else 'frames'} to {out}")


def list_models() -> None:
    """List the bundled models and the architectures."""
    from spidermesh_ros.models.model_file import ModelFile, list_bundled_models
    from spidermesh_ros.models.registry import ARCHITECTURES, NetworkCost, compute_network_cost

    def format_row(name: str, cost: NetworkCost, size: tuple[int, int], score: str) -> list[str]:
        return [name, f"{cost.parameters:,}", f"{cost.gmac:.1f}", f"{size[0]}x{size[1]}", score]

    bundled, architectures = [], []
    for name in list_bundled_models():
        spec = ModelFile.open(name).spec
        cost = compute_network_cost(
            spec.architecture, len(spec.classes), spec.input_size, spec.options
        )
        score = "{miou:.1f} mIoU on {data} {split}".format(**spec.scores) if spec.scores else ""
        bundled.append(format_row(name, cost, spec.input_size, score))
    for name, entry in ARCHITECTURES.items():
        cost = compute_network_cost(name, 9 if entry.uses_thermal else 19, entry.input_size)
        architectures.append(format_row(name, cost, entry.input_size, entry.published_scores))
    columns = "Parameters", "GMAC", "Input"
    print_table(("Bundled model", *columns, "Score"), bundled, numbers=range(1, 4))
    print()
    print_table(("Architecture", *columns, "The paper's mIoU"), architectures, numbers=range(1, 4))
    print("\nArchitectures are counted with 9 classes (MMFANet with 19) and with every head.")


def run_import(
    checkpoint: Annotated[Path, typer.Argument(help="A torch checkpoint or an ONNX model.")],
    classes: Annotated[
        str, typer.Option(help="mfnet, msrs, pst900, cityscapes, camvid, or a class file.")
    ],
    out: Annotated[Path, typer.Option(help="The .safetensors file to write; .onnx for ONNX.")],
    input_size: options.InputSize = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B[,T]", help="The input's mean; or one value.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B[,T]", help="The input's standard deviation.")
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The ONNX model takes BGR.")] = False,
    architecture: Annotated[
        str | None, typer.Option(help="The checkpoint's network, such as package.module:factory.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="The checkpoint's entry to import.")] = None,
) -> None:
    """Convert a checkpoint or a plain ONNX segmentation model to a model file."""
    from spidermesh_ros.classes import find_classes

    class_list, normalization = find_classes(classes), options.parse_normalization(mean, std)
    reject_existing_paths(out)
    is_onnx = checkpoint.suffix.lower() == ".onnx"
    if is_onnx != (out.suffix.lower() == ".onnx"):
        raise UserError(f"--out must end in {'.onnx' if is_onnx else '.safetensors'}")
    if (architecture or key) if is_onnx else bgr:
        raise UserError("--bgr applies only to ONNX, and --architecture and --key to checkpoints")
    if is_onnx:
        from spidermesh_ros.export.onnx_import import import_onnx

        if not normalization:
            raise UserError(
                "an ONNX model needs --mean and --std, such as ImageNet's "
                "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
            )
        spec = import_onnx(checkpoint, class_list, out, normalization, input_size, bgr)
    else:
        from spidermesh_ros.models.checkpoint_import import import_checkpoint

        spec = import_checkpoint(
            checkpoint, class_list, out, input_size, key, architecture, normalization
        )
    (height, width), cameras = spec.input_size, "RGB and thermal" if spec.thermal else "RGB"
    summary = f"{spec.architecture}, {len(class_list)} classes, input {height}x{width}, {cameras}"
    print(f"Wrote {out}: {summary}")


def run_export(
    model: Annotated[str, typer.Argument(help="A bundled model's name, or a model file.")],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    int8: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Quantise on this data set's train split; check on val."),
    ] = None,
    max_loss: Annotated[
        float, typer.Option(min=0, help="Maximum mIoU loss of INT8; 3 times this per class.")
    ] = 1.0,
    input_size: options.InputSize = None,
    float16: Annotated[
        bool, typer.Option("--float16", help="Export in 16 bits, for TensorRT and CUDA.")
    ] = False,
) -> None:
    """Export a model to ONNX, and verify the export against the source model."""
    from spidermesh_ros.export.onnx_file import export_float
    from spidermesh_ros.models.model_file import ModelFile

    if out.suffix.lower() != ".onnx":
        raise UserError(
            f"--out must end in .onnx, the suffix that identifies exports; got {out.name}"
        )
    if int8 and float16:
        raise UserError("--int8 and --float16 are mutually exclusive")
    file = ModelFile.open(model)
    spec = file.spec.replace_fields(input_size=input_size or file.spec.input_size)
    with replace_output_file(out, inputs=[file.weights_path]) as temporary_path:
        if int8:
            summary = _export_int8(file, spec, temporary_path, int8, max_loss)
        else:
            summary = export_float(file, spec, temporary_path, "float16" if float16 else "float32")
    print(f"Wrote {out}: {summary}")


def _export_int8(
    file: "ModelFile", spec: "ModelSpec", path: Path, data: Path, max_loss: float
) -> str:
    from spidermesh_ros.classes import get_class_names
    from spidermesh_ros.export.onnx_file import export_int8
    from spidermesh_ros.inference.int8_calibration import CALIBRATION_FRAME_COUNT
    from spidermesh_training.data.layouts import open_dataset
    from spidermesh_training.evaluation.scoring import score_labeller

    dataset = open_dataset(data)
    class_map = dataset.create_class_map(get_class_names(spec.classes))
    spec = spec.replace_thermal(dataset.thermal)
    train = sample_evenly(dataset.get_samples("train"), CALIBRATION_FRAME_COUNT)
    val = dataset.get_samples("val")
    return export_int8(
        file,
        spec,
        path,
        calibration=[dataset.read_frame(sample)[:2] for sample in train],
        score=lambda model: score_labeller(model, class_map, dataset, val, in_parallel=True),
        max_loss=max_loss,
    )


def run_bench(
    model: Annotated[
        str, typer.Argument(help="A model, or an architecture to time with random weights.")
    ] = DEFAULT_MODEL,
    against: Annotated[
        str | None, typer.Option(help="Another model, whose eager run is the baseline.")
    ] = None,
    backends: Annotated[
        str | None, typer.Option(help="Comma-separated: back ends or precisions.")
    ] = None,
    device: options.Device = "auto",
    threads: Annotated[int, typer.Option(min=0, help="Maximum CPU threads; 0 uses all.")] = 0,
    input_size: options.InputSize = None,
    camera_size: Annotated[
        tuple[int, int] | None,
        typer.Option(
            metavar="HEIGHT WIDTH", help="Frame size; by default the network's input size."
        ),
    ] = None,
    data: options.Data = None,
    rounds: Annotated[int, typer.Option(min=1, help="One-second runs per candidate.")] = 10,
    out: Annotated[Path, typer.Option(help="The JSON file to write.")] = Path("bench.json"),
) -> None:
    """Benchmark the back ends, from uint8 arrays in host memory to labels in host memory."""
    from spidermesh_ros.tools.benchmark import run_benchmark

    frames = _read_sample_frames(data) if data else None
    with replace_output_file(out) as temporary_path:
        report = run_benchmark(
            model, against, backends, device, input_size, camera_size, frames, rounds, threads
        )
        temporary_path.write_text(json.dumps(report, indent=1))
    _print_benchmark(report["contenders"])
    print(f"Times are in ms; the stages are medians. Wrote {out}")


def _read_sample_frames(data: Path) -> list[Any]:
    from spidermesh_ros.tools.benchmark import FRAME_COUNT
    from spidermesh_training.data.layouts import open_dataset

    dataset = open_dataset(data)
    samples = sample_evenly(dataset.get_samples(), FRAME_COUNT)
    return [dataset.read_frame(sample)[:2] for sample in samples]


def _format_backend(result: dict[str, Any]) -> str:
    return " ".join(dict.fromkeys((result["backend"], result["precision"])))


def _print_benchmark(results: list[dict[str, Any]]) -> None:
    headings = ["", "p50", "p99", "CPU", "speed-up", "same", "peak MB", *results[0]["stages_ms"]]
    rows = [
        [
            f"{Path(result['model']).name} {_format_backend(result)}",
            f"{result['p50_ms']:.1f}",
            f"{result['p99_ms']:.1f}",
            f"{result['cpu_ms']:.1f}",
            f"{result['speedup']:.2f}x",
            "" if result["same_labels"] is None else f"{result['same_labels']:.3%}",
            f"{result['peak_mb']:.0f}",
            *(f"{ms:.1f}" for ms in result["stages_ms"].values()),
        ]
        for result in results
    ]
    print_table(headings, rows, numbers=range(1, len(headings)))
