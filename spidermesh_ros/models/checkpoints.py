"""Reading of the weights in checkpoints, as common training tools wrap and name them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.torch_version import TorchVersion

from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.models.torch_pickle import ObjectStub, read_torch_pickle

_LOGGER = logging.getLogger(__name__)
# The files in a checkpoint directory of accelerate, transformers or DeepSpeed.
_DIRECTORY_FILENAMES = ("model.safetensors", "pytorch_model.bin", "mp_rank_00_model_states.pt")
# DataParallel, torch.compile, FSDP and activation checkpointing.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
# The counters that AveragedModel and the profiler thop add to a network.
_COUNTERS = ("n_averaged", "total_ops", "total_params")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|average|averaged|teacher)(?![a-z])")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|callbacks|loops")
_MAX_DEPTH = 4


def read_checkpoint(path: Path, key: str | None = None) -> dict[str, Tensor]:
    """Return a checkpoint's weights on the CPU, without the prefixes of wrapper modules.

    Args:
        path: A torch or safetensors file, or a checkpoint directory.
        key: The dotted path of the entry that holds the weights. The default is the entry with the
            most tensors that is not a moving average.

    Raises:
        UserError: `path` is missing or damaged, calls pickled code, or has no such weights.
    """
    path = next(filter(Path.is_file, (path / name for name in _DIRECTORY_FILENAMES)), path)
    if not path.is_file():
        raise UserError(f"the checkpoint {path} is not a file")
    candidates = dict(_find_state_dicts(_load_checkpoint_file(path)))
    if not candidates:
        raise UserError(f"{path} holds no named weights")
    if key is None:
        largest = max(map(len, candidates.values()))
        keys = [name for name, state in candidates.items() if 2 * len(state) > largest]
        key = min(keys, key=lambda n: (n != "state_dict", bool(_AVERAGE.search(n.lower()))))
        if len(keys) > 1:
            _LOGGER.warning(f"{path} has weights under {keys}; using '{key}' (see --key)")
    elif key not in candidates:
        raise create_choice_error("--key", key, candidates)
    state = {_WRAPPERS.sub("", name): tensor for name, tensor in candidates[key].items()}
    return {name: t for name, t in state.items() if name.rpartition(".")[2] not in _COUNTERS}


def select_submodule(state: Mapping[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """Return the tensors under the prefix with the most `expected` keys, without that prefix.

    Lightning, for example, stores a network as `model.` next to the buffers of its loss.
    """
    matches = Counter(
        key[:start]
        for key in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )
    prefix = max(matches, key=lambda p: (matches[p], not _AVERAGE.search(p.lower())), default="")
    selected = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
    # Checkpoints from before torch 0.4.1 lack these counters, which inference does not use.
    counters = (key for key in expected if key.endswith("num_batches_tracked"))
    return dict.fromkeys(counters, torch.tensor(0)) | selected


def require_safe_unpickling(path: Path) -> None:
    """Raise UserError, naming `path`, if torch is older than 2.6 or is a prerelease of it.

    In those versions a pickle can execute code despite `weights_only`.
    """
    if TorchVersion(torch.__version__) < "2.6":
        raise UserError(
            f"{path} is a pickle, which torch {torch.__version__} cannot open safely; "
            "open it where torch is 2.6 or newer, and copy the resulting .safetensors file"
        )


def _load_checkpoint_file(path: Path) -> Any:
    if path.suffix != ".safetensors":
        require_safe_unpickling(path)
    try:
        return load_file(path) if path.suffix == ".safetensors" else read_torch_pickle(path)
    except UserError as error:
        raise UserError(f"{path} {error}; save the network's state_dict() instead") from None
    except Exception:  # noqa: BLE001 - a damaged pickle can raise almost any exception
        raise UserError(f"{path} is truncated, damaged or not a torch checkpoint") from None


def _find_state_dicts(
    value: Any, keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the dotted path and the tensors of each mapping or pickled module within `value`."""
    if isinstance(value, ObjectStub) and "_modules" in value.attributes:
        yield ".".join(keys), _get_module_state(value)
    elif isinstance(value, Mapping | list | tuple) and len(keys) < _MAX_DEPTH:
        entries = value if isinstance(value, Mapping) else dict(enumerate(value))
        if state := {k: v for k, v in entries.items() if isinstance(k, str) and torch.is_tensor(v)}:
            yield ".".join(keys), state
        for key, entry in entries.items():
            if not _TRAINING_STATE.search(str(key).lower()):
                yield from _find_state_dicts(entry, (*keys, str(key)))


def _get_module_state(module: ObjectStub) -> dict[str, Tensor]:
    """Return the `state_dict` of a module that was pickled whole."""
    attributes = module.attributes
    tensors = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
    transient = attributes.get("_non_persistent_buffers_set", ())
    state = {name: t for name, t in tensors.items() if t is not None and name not in transient}
    for name, child in attributes.get("_modules", {}).items():
        if child is not None:
            state |= {f"{name}.{key}": tensor for key, tensor in _get_module_state(child).items()}
    return state
