"""Process setup and coordination, for a single process or several under torchrun."""

import importlib.util
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.allocator import keep_freed_memory
from spidermesh_training.recipe import Recipe

Value = TypeVar("Value")


def start_accelerator(recipe: Recipe) -> Accelerator:
    """Create the `Accelerator` for `recipe`, on a GPU if one is available.

    Raises:
        UserError: fp16 is requested without a GPU, `batch_size` does not divide among the
            processes, or a tracker is not installed.
    """
    for name in recipe.trackers:
        if not importlib.util.find_spec(name):  # accelerate would ignore it silently
            raise UserError(f"trackers={name} needs that package; run `pip install {name}`")
    cuda = torch.cuda.is_available()
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True  # all batches have the same shape
    precision: str = recipe.mixed_precision
    if precision == "auto":
        has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp16" if cuda else "no"
    if precision == "fp16" and not cuda:
        raise UserError("mixed_precision=fp16 needs a GPU; use bf16 or no")
    # On most steps `optimizer.costly_weights_every` leaves some weights without a gradient.
    has_unused = not cuda or (recipe.optimizer.costly_weights_every or 1) > 1
    ddp = DistributedDataParallelKwargs(find_unused_parameters=has_unused)
    # Cached weight casts cannot be captured in a CUDA graph, and lack gradients after `no_grad`.
    autocast = AutocastKwargs(cache_enabled=False)
    accelerator = Accelerator(
        mixed_precision=precision,
        cpu=not cuda,
        log_with=list(dict.fromkeys(recipe.trackers)) or None,
        kwargs_handlers=[ddp, autocast],
    )
    shard_size, remainder = divmod(recipe.batch_size, accelerator.num_processes)
    if remainder or (shard_size < 2 and not cuda):
        raise UserError(
            f"batch_size={recipe.batch_size} is split over {accelerator.num_processes} processes; "
            "each needs the same number of frames, and on a CPU at least two"
        )
    return accelerator


def run_on_main_process(accelerator: Accelerator, function: Callable[[], Value]) -> Value:
    """Call `function` in the main process only, and broadcast its result.

    A `UserError` or `OSError` from `function` is raised in every process.
    """
    if accelerator.num_processes == 1:
        return function()
    group = _get_long_timeout_group()
    result: list = [None]
    if accelerator.is_main_process:
        try:
            result = [function()]
        except (UserError, OSError) as error:
            result = [error]
    torch.distributed.broadcast_object_list(result, group=group)
    if isinstance(result[0], UserError | OSError):
        raise result[0]
    return result[0]


@cache
def _get_long_timeout_group() -> Any:
    """Create a group with a long timeout: dataset validation can exceed NCCL's ten minutes."""
    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def get_loader_worker_count(recipe: Recipe, reads_files: bool) -> int:
    """Return `recipe.workers`, or a default number of loader threads for this machine.

    `reads_files` is whether drawing an example may read a file.
    """
    if recipe.workers is not None:
        return recipe.workers
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # On a CPU the network uses every core, and loading is a small part of a step.
    return min(8, cores - 1) if torch.cuda.is_available() and reads_files else 0
