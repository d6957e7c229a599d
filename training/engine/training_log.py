"""Progress reporting of a run: the progress bar, console lines, TensorBoard and trackers."""

import os
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from torch.utils.tensorboard import SummaryWriter

from spidermesh_ros.utils.files import annotate_write_errors
from spidermesh_ros.utils.progress import LOG_INTERVAL, create_progress_bar
from spidermesh_ros.utils.schema import Schema
from spidermesh_training.engine.optimizers import TrainingState
from spidermesh_training.recipe import Recipe

_PROJECT_NAME = "spidermesh"


class TrainingLog:
    """Logs a run to the console, TensorBoard and `recipe.trackers`. Use it as a context manager.

    A failed write, as on a full disk, raises an `OSError` that names `directory`.

    Args:
        directory: Directory of the TensorBoard event files.
        first_step: The step to resume from. TensorBoard discards earlier runs' events after it.
        progress: Initial completed fraction, from 0 to 1.
        accelerator: Provides the trackers. Only its main process logs.
        recipe: The training recipe, which the trackers store.
    """

    def __init__(
        self,
        directory: Path,
        first_step: int,
        progress: float,
        accelerator: Accelerator,
        recipe: Recipe,
    ) -> None:
        self._directory, self._accelerator = directory, accelerator
        active = accelerator.is_main_process
        if recipe.trackers:
            _start_trackers(accelerator, recipe)
        threading.excepthook = partial(_filter_thread_error, threading.excepthook)
        with annotate_write_errors(directory):
            self._writer = SummaryWriter(directory, purge_step=first_step + 1) if active else None
        self._bar = create_progress_bar(visible=active)
        self._task = self._bar.add_task("Training", total=1)
        self._bar.update(self._task, completed=progress)

    def __enter__(self) -> "TrainingLog":
        self._last_log_time = time.monotonic()
        self._bar.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._bar.stop()
        if self._writer:
            with annotate_write_errors(self._directory):
                self._writer.close()

    def log_message(self, line: str) -> None:
        """Print `line` to standard output."""
        if self._writer:
            print(line, flush=True)

    def log_step(
        self, state: TrainingState, progress: float, learning_rate: float, losses: dict[str, float]
    ) -> None:
        """Record the learning rate and the `losses` of a step, and show `progress` (0 to 1)."""
        if not self._writer:
            return
        scalars = {f"loss/{name}": loss for name, loss in losses.items()}
        self._log_scalars({"rate": learning_rate, **scalars}, state.step)
        status = f"step {state.step}, loss {sum(losses.values()):.3f}"
        self._bar.update(self._task, completed=progress, description=status)
        if self._bar.disable and time.monotonic() - self._last_log_time > LOG_INTERVAL:
            self._last_log_time = time.monotonic()
            self.log_message(f"{status}, {state.seconds * (1 / progress - 1) / 60:.0f} min left")

    def log_validation(self, step: int, scores: dict[str, Any], images: list[np.ndarray]) -> None:
        """Record the validation `scores` and the HxWx3 sample `images` of `step`."""
        if not self._writer:
            return
        self.log_message(f"step {step}: validation mIoU {scores['miou']:.2f}")
        scalars = {f"iou/{name}": iou for name, iou in scores["iou"].items() if iou is not None}
        self._log_scalars({"validation/miou": scores["miou"], **scalars}, step)
        with annotate_write_errors(self._directory):
            for index, image in enumerate(images):
                self._writer.add_image(f"samples/{index}", image, step, dataformats="HWC")

    def _log_scalars(self, scalars: dict[str, float], step: int) -> None:
        assert self._writer
        with annotate_write_errors(self._directory):
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, step)
        # MLflow rejects other characters in a metric's name, and a class name may have any.
        renamed = {re.sub(r"[^\w/ -]", "_", name): value for name, value in scalars.items()}
        self._accelerator.log(renamed, step)


def _start_trackers(accelerator: Accelerator, recipe: Recipe) -> None:
    """Start a run that is named after `recipe.out` in each tracker, and store the recipe in it."""
    options = {
        "wandb": {"name": recipe.out.name, "dir": recipe.out},
        "mlflow": {"run_name": recipe.out.name},
    }
    config: dict[str, Any] = {}
    for key, value in recipe.to_portable_dict().items():
        is_section = isinstance(getattr(recipe, key), Schema)
        config |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    # accelerate passes the project to W&B explicitly, which overrides this variable.
    project = os.environ.get("WANDB_PROJECT", _PROJECT_NAME)
    accelerator.init_trackers(project, config, options)


def _filter_thread_error(default_hook: Callable, error: threading.ExceptHookArgs) -> None:
    """Suppress the traceback of TensorBoard's writer thread, whose error the next call raises."""
    if not type(error.thread).__module__.startswith("tensorboard."):
        default_hook(error)
