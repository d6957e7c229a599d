"""The output directory of a run: its ownership, lock and checkpoint."""

import fcntl
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import yaml

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.checkpoints import require_safe_unpickling
from spidermesh_ros.utils.files import annotate_write_errors, remove_partial_files, write_atomically
from spidermesh_ros.utils.schema import read_yaml
from spidermesh_training.recipe import MACHINE_KEYS, Recipe, migrate_recipe

CHECKPOINT_FORMAT = 2  # format 1 has no `spec` key
_IGNORED_KEYS = {"data", *MACHINE_KEYS}  # `data` is compared by its fingerprint instead


class RunDirectory:
    """The files of a run in `recipe.out`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.path = recipe.out
        self.model = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.pt"
        self.tensorboard = self.path / "tensorboard"
        self.features = self.path / ".features"
        self._recipe_file = self.path / "recipe.yaml"

    def validate_ownership(self) -> None:
        """Raise `UserError` unless the directory is empty or holds a run of the same recipe."""
        if not self._recipe_file.exists():
            if self.path.exists() and any(self.path.iterdir()):
                raise UserError(f"{self.path} is not empty and not a run; choose another out=DIR")
        elif (changed := self._find_changed_keys()) and not self._is_abandoned():
            raise UserError(
                f"{self.path} holds another run (it differs in {', '.join(changed)}); "
                f"choose another out=DIR, or resume it with `train {self._recipe_file}`"
            )

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the directory, write `recipe.yaml` for a new run, and remove partial files.

        Raises:
            UserError: Another process holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        is_new = not self._recipe_file.exists() or self._is_abandoned()
        with self._recipe_file.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another process is training in {self.path}") from None
            if is_new:
                text = yaml.safe_dump(self._recipe.model_dump(mode="json"), sort_keys=False)
                # Not atomically: replacing the file would detach it from the lock.
                with annotate_write_errors(self._recipe_file):
                    self._recipe_file.write_text(text)
            remove_partial_files(self.path)
            yield

    def _find_changed_keys(self) -> list[str]:
        values = migrate_recipe(read_yaml(self._recipe_file), self._recipe_file)
        saved = Recipe.validate_values(values, self._recipe_file)
        return [k for k, v in self._recipe if k not in _IGNORED_KEYS and v != getattr(saved, k)]

    def _is_abandoned(self) -> bool:
        """Return whether the run stopped with no weights saved, so another recipe may reuse it."""
        return self.tensorboard.exists() and not (self.checkpoint.exists() or self.model.exists())

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Write `state` and the format version to `checkpoint.pt` atomically."""
        # Serialize in memory first, because `torch.save` hides the cause of a failed write.
        torch.save({"format": CHECKPOINT_FORMAT, **state}, buffer := io.BytesIO())
        with write_atomically(self.checkpoint) as partial:
            partial.write_bytes(buffer.getbuffer())

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Load `checkpoint.pt` to the CPU, or return None if it does not exist.

        Raises:
            UserError: The file is corrupt or has a newer format.
        """
        if not self.checkpoint.exists():
            return None
        require_safe_unpickling(self.checkpoint)
        try:
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise UserError(f"{self.checkpoint} is damaged; remove it to start again") from None
        if state.get("format") not in range(1, CHECKPOINT_FORMAT + 1):
            raise UserError(f"{self.checkpoint} needs a newer spidermesh_ros")
        return state
