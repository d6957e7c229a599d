"""The `calibrate` command."""

from pathlib import Path
from typing import Annotated

import typer

from spidermesh_ros.cli import options
from spidermesh_ros.cli.node_settings import PAIRING, add_setting_options
from spidermesh_ros.errors import UserError
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.output_directory import reject_existing_paths

_Lens = Annotated[
    Path | None,
    typer.Option(help="Intrinsics from camera_calibration or Kalibr; overrides camera_info."),
]


@add_setting_options(*PAIRING, "working_distance")
def run_calibrate(
    settings: Settings,
    source: Annotated[
        Path | None, typer.Argument(help="A bag, or a directory with rgb/ and thermal/.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The output file; a .png preview is written next to it.")
    ] = Path("registration.yaml"),
    points: Annotated[
        Path | None, typer.Option(help="A CSV file of thermal_x, thermal_y, rgb_x, rgb_y.")
    ] = None,
    camchain: Annotated[
        Path | None, typer.Option(help="A Kalibr camchain to convert instead of fitting.")
    ] = None,
    rgb_lens: _Lens = None,
    thermal_lens: _Lens = None,
    rgb: options.RgbTopic = None,
    thermal: options.ThermalTopic = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite existing files.")] = False,
) -> None:
    """Estimate the thermal-to-RGB registration and write it to a file."""
    from spidermesh_ros.bags.topics import CameraTopics
    from spidermesh_ros.calibration.calibrate import (
        calibrate_from_camchain,
        calibrate_from_recording,
        write_alignment_image,
    )
    from spidermesh_ros.calibration.from_frames import FRAME_COUNT
    from spidermesh_ros.calibration.recording import sample_pairs

    if camchain and (points or rgb_lens or thermal_lens):
        raise UserError("--camchain cannot be combined with --points, --rgb-lens or --thermal-lens")
    preview = out.with_suffix(".png")
    if preview == out:
        raise UserError("--out is the registration file, not the preview; use the suffix .yaml")
    if not replace:
        reject_existing_paths(out, preview, hint="choose another --out, or add --replace")
    topics = CameraTopics(rgb, thermal)
    pairs = sample_pairs(source, topics, settings, FRAME_COUNT) if source else []
    if camchain:
        file, quality = calibrate_from_camchain(camchain, topics, settings.working_distance)
    elif source:
        file, quality = calibrate_from_recording(
            source, pairs, topics, {"rgb": rgb_lens, "thermal": thermal_lens}, points
        )
    else:
        raise UserError("specify a bag or a directory to calibrate from, or --camchain FILE")
    file.write_yaml(out)
    if pairs:
        write_alignment_image(preview, pairs, out)
    reminder = f" Look at {preview} before you rely on it." if pairs else ""
    print(f"Wrote {out}: {quality}.{reminder}")
