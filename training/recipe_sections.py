"""The sections of a training recipe. docs/training.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from spidermesh_ros.models.model_file import InputSize
from spidermesh_ros.utils.files import expand_user_path
from spidermesh_ros.utils.schema import Schema

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
ResolvedPath = Annotated[Path, AfterValidator(lambda path: expand_user_path(path).resolve())]


class Model(Schema):
    """The `model` section: the architecture or start model, its classes and its input."""

    architecture: str | None = None
    start_from: str | None = None
    classes: str | None = None
    keep_classes: bool = False
    frozen: bool = False
    add_context: bool = False
    context_weights: dict[str, UnitInterval] = Field(default_factory=dict)
    fixed_statistics: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    pretrained: bool = False
    encoder_weights: ResolvedPath | None = None
    input_size: InputSize | None = None
    thermal: dict[str, Any] = Field(default_factory=dict)
    float16: bool = False
    terms: str = ""

    @model_validator(mode="after")
    def _validate_source(self) -> "Model":
        if bool(self.architecture) == bool(self.start_from):
            raise ValueError("set either architecture or start_from")
        if self.start_from and (self.options or self.pretrained or self.encoder_weights):
            raise ValueError("start_from excludes options, pretrained and encoder_weights")
        if self.keep_classes and (self.classes or not self.start_from):
            raise ValueError("keep_classes requires start_from, and excludes classes")
        if self.fixed_statistics and not self.start_from:
            raise ValueError("fixed_statistics requires start_from")
        if self.frozen and not self.keep_classes:
            raise ValueError("frozen=true can only add classes; set keep_classes=true")
        if self.add_context and (self.frozen or not self.start_from):
            raise ValueError("add_context requires start_from, and excludes frozen")
        if self.context_weights and not self.add_context:
            raise ValueError("context_weights requires add_context=true")
        return self

    @property
    def trains_branch_only(self) -> bool:
        """Whether the start model's weights stay unchanged, and only a new branch is trained."""
        return self.frozen or self.add_context

    @property
    def has_own_classes(self) -> bool:
        """Whether the recipe determines the model's classes, rather than the dataset."""
        return bool(self.classes or self.keep_classes)


class Optimizer(Schema):
    """The `optimizer` section: the algorithm, learning rate schedule and EMA decay."""

    name: Literal["sgd", "adamw", "muon"] = "adamw"
    rate: PositiveFloat = 0.001
    encoder_rate_factor: Weight = 1
    momentum: Fraction = 0.9
    beta2: Fraction = 0.999
    weight_decay: Weight = 0.01
    max_gradient_norm: PositiveFloat | None = None
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    decay: Literal["polynomial", "exponential"] = "polynomial"
    power: PositiveFloat = 0.9
    gamma: UnitInterval = 0.99
    average: Fraction = 0
    costly_weights_every: PositiveInt | None = None


class Loss(Schema):
    """The `loss` section: the weights and options of the loss terms."""

    auxiliary: Weight = 1
    stride: Annotated[int, Field(ge=1, le=8)] = 1
    class_balance: UnitInterval = 0
    class_weights: dict[str, Weight] = Field(default_factory=dict)
    epsilon: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-30
    small_people: Annotated[float, Field(ge=1)] = 1
    dice: Weight = 0
    dice_smoothing: Annotated[float, Field(gt=0, le=1)] | None = None
    demand: Weight = 0
    remember: Weight = 0
    hard_pixel_threshold: UnitInterval | None = None
    hard_pixel_minimum: PositiveInt = 10_000


class Augment(Schema):
    """The `augment` section: the probability or strength of each augmentation."""

    flip: UnitInterval = 0.5
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0
    scale: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    rotation: UnitInterval = 0
    crop: InputSize | None = None
    paste: UnitInterval = 0
    paste_people: UnitInterval = 0
    rare_class_focus: UnitInterval = 0
    close_up: UnitInterval = 0
    other_rgb: UnitInterval = 0
    other_thermal: UnitInterval = 0
    black_hot: UnitInterval = 0
    grey_as_thermal: UnitInterval = 0
    hidden_people: UnitInterval = 0
    color_jitter: UnitInterval = 0
    thermal_jitter: UnitInterval = 0
    misregistration: Weight = 0
    narrow_thermal: UnitInterval = 0
    cutout: UnitInterval = 0
    m_cutout: UnitInterval = 0
    cutout_side: UnitInterval = 0.3
    glare: UnitInterval = 0
    dusk: UnitInterval = 0
    camera_dropout: UnitInterval = 0
    outliers: UnitInterval = 0
    blank_views: UnitInterval = 0
    generated: UnitInterval = 0


class Semi(Schema):
    """The `semi` section: semi-supervised training on unlabelled frames."""

    unlabelled: ResolvedPath | None = None
    hide_labels: Fraction = 0
    weight: Weight = 1
    teacher: Literal["auto", "other_head"] = "auto"
    confidence: Fraction = 0.8
    cutout_side: UnitInterval = 0.5
    ignore_background: bool = False


class Distill(Schema):
    """The `distill` section: training on a teacher's pseudo-labels, outputs and features."""

    data: ResolvedPath | None = None
    share: UnitInterval = 0.5
    without_thermal: UnitInterval = 0.25
    features: Weight = 0
    backbone: Literal["small", "base"] = "small"
    model: str | None = None
    weight: Weight = 0.5
    narrow_labels: Fraction = 0

    @model_validator(mode="after")
    def _validate_teacher(self) -> "Distill":
        if self.narrow_labels and not self.model:
            raise ValueError("narrow_labels requires distill.model")
        return self


class MixedSet(Schema):
    """An entry of `mix`: an additional dataset and its fraction of the examples."""

    data: ResolvedPath
    share: Annotated[float, Field(gt=0, lt=1)]
    map: dict[str, str] = Field(default_factory=dict)
