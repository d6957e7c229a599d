"""The table of commands, and the conversion of their errors to one line."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cv2
import typer

from spidermesh_ros.cli import bag, calibrate, model_commands, ros_commands, training_commands
from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.allocator import reuse_frame_buffers

_ROS_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}
_PARAMETER_COMMANDS = ("node", "doctor")  # their errors suggest ROS parameters, not options
_ROS_HINT = "source your ROS 2 installation or, without one, install spidermesh_ros[ros]"
_INSTALL_HINTS = {
    **dict.fromkeys(("rclpy", "sensor_msgs", "diagnostic_msgs", "rcl_interfaces"), _ROS_HINT),
    "visualization_msgs": _ROS_HINT,
    **dict.fromkeys(("accelerate", "tensorboard"), "install spidermesh_ros[train]"),
    **dict.fromkeys(("torch", "timm", "jinja2"), "use the default installation of spidermesh_ros"),
    "transformers": "install spidermesh_ros[teach]",
    **dict.fromkeys(
        ("rosbags", "mcap", "zstandard", "pycocotools"), "install spidermesh_ros[bags]"
    ),
    **dict.fromkeys(("onnx", "onnxscript"), "install spidermesh_ros[export]"),
}

app = typer.Typer(
    help="RGB-thermal semantic segmentation for ROS 2.", add_completion=False, rich_markup_mode=None
)
app.command("demo")(ros_commands.run_demo_command)
app.command("node", context_settings=_ROS_ARGUMENTS)(ros_commands.run_node_command)
app.command("doctor")(ros_commands.run_doctor)
app.command("play", context_settings=_ROS_ARGUMENTS)(ros_commands.run_play)
app.command("predict")(model_commands.run_predict)
app.command("train")(training_commands.run_train)
app.command("teach")(training_commands.run_teach)
app.command("adapt")(training_commands.run_adapt)
app.command("eval")(training_commands.run_eval)
app.command("import")(model_commands.run_import)
app.command("export")(model_commands.run_export)
app.add_typer(bag.app, name="bag")
app.command("calibrate")(calibrate.run_calibrate)
app.command("bench")(model_commands.run_bench)
app.command("models")(model_commands.list_models)


def run_app(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. A user error is one line, without a traceback."""
    _silence_libraries()
    reuse_frame_buffers()
    arguments = list(arguments) or ["--help"]
    try:
        command = typer.main.get_command(app)
        with _log_to_stderr():
            return command(arguments, "spidermesh", standalone_mode=False) or 0
    except UserError as error:
        cause = error.format_text(as_option=arguments[0] not in _PARAMETER_COMMANDS)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        cause = f"{package} is not installed; {_INSTALL_HINTS.get(package, 'install it with pip')}"
    except typer.Abort:
        return 130
    except Exception as error:
        # The parser's errors share no public base class across typer's releases.
        if not hasattr(error, "format_message"):
            raise
        cause = error.format_message()
    print(f"error: {cause}", file=sys.stderr)
    return 1


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the library's warnings for the duration of a command."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("spidermesh_ros", "spidermesh_training")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def _silence_libraries() -> None:
    """Configure dependencies for a command; a program that imports the library keeps its own."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # They repeat the errors that we raise, and warn about every vendor tag in a radiometric TIFF.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # older OpenCV has it at the top
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    warnings.filterwarnings("ignore", module=r"PIL\.")
