"""The training loop."""

import math
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from spidermesh_ros.classes import get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network_io import convert_to_float16, save_model
from spidermesh_ros.models.registry import create_network
from spidermesh_training.data.batches import ExampleSampler, create_batch_iterator
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.data.overlap import FRAMES_KEY, encode_fingerprints
from spidermesh_training.data.selection import select_frames
from spidermesh_training.engine.checkpoints import RunDirectory
from spidermesh_training.engine.context_branch import weight_classifiers
from spidermesh_training.engine.distillation import (
    FeatureDistillationLoss,
    LwfLoss,
    fill_feature_cache,
    open_feature_cache,
)
from spidermesh_training.engine.distributed import (
    get_loader_worker_count,
    run_on_main_process,
    start_accelerator,
)
from spidermesh_training.engine.initialization import ModelInitializer
from spidermesh_training.engine.optimizers import Schedule, TrainingState
from spidermesh_training.engine.summary import describe_classes_and_cameras, format_run_summary
from spidermesh_training.engine.teacher import Teacher
from spidermesh_training.engine.trainer import Trainer
from spidermesh_training.engine.training_log import TrainingLog
from spidermesh_training.engine.validation import validate_weights
from spidermesh_training.recipe import Recipe

# In 16-bit precision a batch may overflow and is skipped. Many in succession mean divergence.
_MAX_CONSECUTIVE_OVERFLOWS = 5
_GPU_LOG_INTERVAL = 50  # steps
_PendingStep = tuple[TrainingState, float, dict[str, torch.Tensor]]  # with learning rate and losses


def train_model(recipe: Recipe) -> Path:
    """Train `recipe`, or resume it from the checkpoint in `recipe.out`.

    Returns:
        The path of the model file.

    Raises:
        UserError: The data or the output directory is invalid, or the loss diverges.
    """
    accelerator = start_accelerator(recipe)
    directory = RunDirectory(recipe)
    run_on_main_process(accelerator, directory.validate_ownership)
    run = _Run(recipe, directory, accelerator)
    with ExitStack() as stack:
        run_on_main_process(accelerator, lambda: stack.enter_context(directory.lock_directory()))
        run.run_steps()
        shutil.rmtree(directory.features, ignore_errors=True)
    accelerator.end_training()
    return directory.model


class _Run:
    """The state of one training run, new or resumed."""

    def __init__(self, recipe: Recipe, directory: RunDirectory, accelerator: Accelerator) -> None:
        self.recipe, self.directory, self.accelerator = recipe, directory, accelerator
        self.dataset = open_dataset(recipe.data, recipe.model_labelled)
        saved = run_on_main_process(accelerator, directory.load_checkpoint)
        self.start = ModelInitializer(recipe, self.dataset, bool(saved and saved["format"] == 1))
        spec, classes = self.start.spec, get_class_names(self.start.spec.classes)
        self.frames = run_on_main_process(
            accelerator, lambda: select_frames(self.dataset, recipe, classes, bool(spec.thermal))
        )
        has_pseudo_labeller = "auxiliary" in spec.heads or (
            spec.thermal and recipe.uses_ema_teacher
        )
        if self.frames.unlabelled and not has_pseudo_labeller:
            raise UserError(
                "semi-supervised training needs the two heads of a SpiderMesh, or an RGB-thermal "
                "network with optimizer.average above 0 and semi.teacher=auto"
            )
        keeps_range = recipe.model.trains_branch_only or (spec.thermal and spec.thermal.equalize)
        if self.frames.thermal_range and not keeps_range:
            measured = {"trained_range": self.frames.thermal_range}
            spec = spec.replace_thermal(measured | recipe.model.thermal)
        if saved and "spec" in saved:  # a bundled start model may have changed since
            spec = ModelSpec.model_validate_json(saved["spec"])
        self.spec = spec
        self.teacher = None
        if recipe.distill.model:
            self.teacher = Teacher(recipe.distill, spec, self.frames.label_sets, accelerator.device)
        self.features = None
        if recipe.distill.features:
            if not self.frames.cameras[0]:
                raise UserError("distill.features needs RGB images, and no frame has one")
            self.features = open_feature_cache(directory.features, recipe.distill.backbone)
        self.sampler = ExampleSampler(self.frames, spec, recipe, self.features)
        self._overflow_count = 0
        self.schedule = Schedule(recipe, len(self.frames.labelled))
        self.trainer, self.state = self._start_or_resume_run(saved)

    def _start_or_resume_run(self, saved: dict[str, Any] | None) -> tuple[Trainer, TrainingState]:
        recipe, spec, start = self.recipe, self.spec, self.start
        identity = self._identify_data()
        if saved and any(saved.get(key, value) != value for key, value in identity.items()):
            raise UserError(
                f"{self.directory.path} was trained on other data; choose another out=DIR"
            )
        lwf_loss = None
        if recipe.loss.remember and start.file and start.inheritance:
            lwf_loss = LwfLoss(start.file, start.inheritance, self.frames.label_sets)
        torch.manual_seed(recipe.seed)
        if saved is None:
            network = start.create_network(self.frames.sources[0])
        else:
            network = create_network(spec.architecture, len(spec.classes), spec.options)
        feature_loss = self.features and FeatureDistillationLoss(
            network.feature_widths, self.features.channels
        )
        trainer = Trainer(
            network,
            spec,
            recipe,
            self.frames,
            self.accelerator,
            lwf_loss,
            feature_loss,
            self.teacher,
        )
        if saved is None:
            return trainer, TrainingState()
        trainer.load_state_dict(saved["learner"])
        return trainer, TrainingState(**saved["position"])

    def run_steps(self) -> None:
        """Train until the schedule ends, with periodic validation and checkpoints."""
        recipe, state, schedule = self.recipe, self.state, self.schedule
        accelerator, progress = self.accelerator, schedule.get_progress(state)
        log = TrainingLog(self.directory.tensorboard, state.step, progress, accelerator, recipe)
        log.log_message(format_run_summary(self.frames, self.spec, state.step, accelerator.device))
        for line in describe_classes_and_cameras(self.frames, self.spec, self.start, recipe):
            log.log_message(line)
        workers = self._prepare_frames(log) if progress < 1 else 0
        shard = accelerator.process_index, accelerator.num_processes
        batches = create_batch_iterator(
            self.sampler, recipe.batch_size, state.step, accelerator.device, shard, workers
        )
        # Reading a loss waits for the device, so a GPU's losses are read several steps later.
        max_pending = 1 if accelerator.device.type == "cpu" else _GPU_LOG_INTERVAL
        pending: list[_PendingStep] = []
        started, saved_at = time.monotonic() - state.seconds, state.seconds
        with log, closing(batches):
            while schedule.get_progress(state) < 1:
                # A seed per step reproduces dropout and augmentation after a resume.
                torch.manual_seed(hash((recipe.seed, state.step, shard[0])) % 2**32)
                learning_rate = schedule.get_learning_rate(state)
                losses = self.trainer.run_step(next(batches), learning_rate, state.step)
                state.step += 1
                # All processes use the main process's clock, so that they stop at the same step.
                state.seconds = run_on_main_process(accelerator, lambda: time.monotonic() - started)
                pending.append((replace(state), learning_rate, losses))

                validation_is_due = schedule.count_due_validations(state) > state.validations
                is_saving = (
                    validation_is_due or state.seconds - saved_at >= recipe.checkpoint_seconds
                )
                if is_saving or len(pending) >= max_pending:
                    self._log_steps(pending, log)
                    pending.clear()
                if is_saving:
                    if not run_on_main_process(accelerator, self.trainer.is_finite):
                        raise self._create_divergence_error(state.step)
                    if validation_is_due:
                        self._validate_and_save_best_model(log)
                    run_on_main_process(accelerator, self._save_checkpoint)
                    saved_at = state.seconds
            log.log_message(f"The model is {self.directory.model}")

    def _prepare_frames(self, log: TrainingLog) -> int:
        """Cache the frames and the teachers' results, and return the number of loader threads."""
        recipe, sampler, device = self.recipe, self.sampler, self.accelerator.device
        budgets = {}
        # The targets of feature distillation are computed from frames in host memory.
        if device.type == "cuda" and not self.features:
            gigabytes, free_bytes = recipe.gpu_cache_gigabytes, torch.cuda.mem_get_info()[0]
            budgets[device] = free_bytes / 4 if gigabytes is None else 1e9 * gigabytes
        budgets[torch.device("cpu")] = 1e9 * recipe.cache_gigabytes
        log.log_message(f"Loading {len(sampler.samples)} frames")
        counts = sampler.cache.cache_frames(sampler.samples, budgets)
        uncached_count = len(sampler.samples) - sum(counts)
        parts = [f"{count} on {key.type}" for key, count in zip(budgets, counts, strict=True)]
        log.log_message(f"Cached frames: {', '.join(parts)}; {uncached_count} are read on demand")
        if self.teacher and recipe.distill.narrow_labels:
            log.log_message(f"Narrowing the partial labels with {recipe.distill.model}")
            with self.accelerator.autocast():
                self.teacher.narrow_cached_labels(sampler.cache, self.frames.sources)
        if self.features:
            directory, size = self.directory.features, recipe.distill.backbone
            fill_feature_cache(
                directory, size, self.frames.sources, sampler.cache, self.accelerator
            )
        if self.trainer.is_compiled:
            log.log_message(
                "Compiling the training step, which takes several minutes the first time"
            )
        if device.type == "cuda":
            log.log_message("The first step selects cuDNN's algorithms, which can take a minute")
        return get_loader_worker_count(recipe, bool(uncached_count or self.features))

    def _log_steps(self, pending: list[_PendingStep], log: TrainingLog) -> None:
        """Log the `pending` steps, and raise `UserError` if their losses show divergence."""
        for state, learning_rate, terms in pending:
            losses = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
            is_finite = math.isfinite(sum(losses.values()))
            self._overflow_count = 0 if is_finite else self._overflow_count + 1
            if self._overflow_count > _MAX_CONSECUTIVE_OVERFLOWS:
                raise self._create_divergence_error(state.step)
            log.log_step(state, self.schedule.get_progress(state), learning_rate, losses)

    def _validate_and_save_best_model(self, log: TrainingLog) -> None:
        state, samples = self.state, self.frames.validation
        state.validations = self.schedule.count_due_validations(state)
        weights = run_on_main_process(self.accelerator, self.trainer.get_deployed_weights)
        if self.recipe.model.add_context:
            weights = weight_classifiers(weights, self.spec, self.recipe.model.context_weights)
        if self.recipe.model.float16:
            weights = convert_to_float16(weights)
        scores: dict[str, Any] = {}
        if samples:
            scores, images = validate_weights(weights, self.spec, self.frames, self.accelerator)
            log.log_validation(state.step, scores, images)
            if scores["miou"] <= state.best_miou:
                return
            state.best_miou = scores["miou"]
            split = "val" if "val" in self.dataset.splits else "held-out train"
            scores |= {"data": self.dataset.root.name, "split": split, "frames": len(samples)}
            if self.dataset.file.model_labelled_by:
                scores["split"] = f"model-labelled {split}"
        training = {"recipe": self.recipe.to_portable_dict(), "step": state.step}
        training[FRAMES_KEY] = encode_fingerprints(self.frames.image_fingerprints, self.start.file)
        teachers = [source.dataset.file.model_labelled_by for source in self.frames.sources]
        if self.recipe.distill.narrow_labels:
            teachers.append(Path(self.recipe.distill.model or "").name)
        if teacher_names := sorted(set(filter(None, teachers))):
            training["model_labelled_by"] = teacher_names
        spec = self.spec.replace_fields(training=training, scores=scores)
        run_on_main_process(
            self.accelerator, lambda: save_model(self.directory.model, spec, weights)
        )

    def _identify_data(self) -> dict[str, str]:
        """Return digests of the frames' names and labels, and of their images' contents."""
        images = sorted(chain.from_iterable(self.frames.image_fingerprints.values()))
        return {"frames": self.frames.fingerprint, "images": sha256(b"".join(images)).hexdigest()}

    def _save_checkpoint(self) -> None:
        self.directory.save_checkpoint(
            {
                **self._identify_data(),
                "spec": self.spec.model_dump_json(),
                "position": asdict(self.state),
                "learner": self.trainer.state_dict(),
            }
        )

    def _create_divergence_error(self, step: int) -> UserError:
        return UserError(
            f"the loss became NaN or infinite at step {step}; the files in "
            f"{self.directory.path} predate that step. Try a lower optimizer.rate"
        )
