"""The DINOv2 teacher: a small head on frozen features of both cameras, and its file format."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from spidermesh_ros.classes import Classes, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result
from spidermesh_ros.models.layers import (
    append_bn_relu,
    create_conv,
    create_conv_bn_relu,
    resize_like,
)
from spidermesh_ros.models.model_file import InputSize
from spidermesh_ros.models.network import validate_state_dict
from spidermesh_ros.utils.files import write_atomically
from spidermesh_ros.utils.schema import Schema, parse_yaml
from spidermesh_training.engine.dino_features import MAX_INPUT_SIZE, PATCH_SIZE, Backbone
from spidermesh_training.engine.pretrained import Runtime, preprocess_for_teacher

FORMAT = 1
_METADATA_KEY = "spidermesh_teacher"
_CHANNELS = 128
_DETAIL_CHANNELS = 32


class Head(nn.Module):
    """The teacher's trained part: semantics from DINOv2 features, and edges from the pixels."""

    def __init__(self, feature_channels: int, class_count: int) -> None:
        super().__init__()
        self.meaning = nn.Sequential(
            nn.Dropout2d(0.2),
            create_conv_bn_relu(2 * feature_channels, _CHANNELS),
            create_conv_bn_relu(_CHANNELS, _CHANNELS, 3),
            create_conv_bn_relu(_CHANNELS, _DETAIL_CHANNELS),
        )
        self.detail = nn.Sequential(
            create_conv_bn_relu(4, _DETAIL_CHANNELS // 2, 3, stride=2),
            create_conv_bn_relu(_DETAIL_CHANNELS // 2, _DETAIL_CHANNELS, 3, stride=2),
        )
        self.classifier = nn.Sequential(
            create_conv_bn_relu(2 * _DETAIL_CHANNELS, _DETAIL_CHANNELS, 3),
            append_bn_relu(
                create_conv(_DETAIL_CHANNELS, _DETAIL_CHANNELS, 3, dilation=2), _DETAIL_CHANNELS
            ),
            nn.Conv2d(_DETAIL_CHANNELS, class_count, 1),
        )

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Return logits at stride 4 of `pixels`, which is Nx4xHxW uint8 with thermal last.

        `features` holds the patch features of both cameras, concatenated by channel.
        """
        detail = self.detail(pixels.float() / 64 - 1.5)
        semantic = resize_like(self.meaning(features.float()), detail, align_corners=False)
        return self.classifier(torch.cat([semantic, detail], dim=1))


class TeacherSpec(Schema):
    """The metadata of a saved teacher."""

    format: int = FORMAT
    backbone: str
    classes: Classes
    fitted_on: str
    # The cameras and lighting of its training frames; it is not applied to any others.
    rgb: bool
    thermal: bool
    night: bool
    size: InputSize = MAX_INPUT_SIZE  # larger frames are downsampled to this size

    @classmethod
    def from_file(cls, path: Path) -> "TeacherSpec":
        """Read the metadata at `path`; raise UserError unless it is a supported teacher file."""
        if not path.exists():
            raise UserError(f"the teacher {path} does not exist")
        try:
            with safe_open(path, "numpy") as file:
                values = parse_yaml((file.metadata() or {})[_METADATA_KEY], path)
        except (SafetensorError, KeyError, OSError):
            raise UserError(f"{path} is not a teacher that `spidermesh teach` saved") from None
        if str(values.get("format")) != str(FORMAT):
            raise UserError(f"{path} needs a newer spidermesh_ros")
        return cls.validate_values(values, path)


class PatchView(NamedTuple):
    """A frame's features, and its pixels resized to a whole number of patches."""

    features: list[np.ndarray | None]  # CxHxW for RGB and for thermal
    pixels: np.ndarray  # HxWx4


class DinoTeacher:
    """A dense teacher that segments with a `Head` on a frozen DINOv2 backbone."""

    def __init__(self, spec: TeacherSpec, backbone: Backbone) -> None:
        self.spec, self.backbone = spec, backbone
        self.classes = get_class_names(spec.classes)
        self.device = backbone.runtime.device
        torch.manual_seed(0)
        self.head = Head(backbone.channels, len(spec.classes)).to(self.device).eval()
        self.head.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def load(cls, path: Path, runtime: Runtime) -> "DinoTeacher":
        """Load the teacher at `path` onto `runtime`; raise UserError if the file is invalid."""
        spec = TeacherSpec.from_file(path)
        teacher, state = cls(spec, Backbone(spec.backbone, runtime)), load_file(path)
        validate_state_dict(state, teacher.head.state_dict(), path)
        teacher.head.load_state_dict(state)
        return teacher

    def save(self, path: Path) -> None:
        """Save the spec and the head's weights to `path`; the backbone is downloaded by name."""
        state = {key: tensor.cpu().contiguous() for key, tensor in self.head.state_dict().items()}
        with write_atomically(path) as temporary:
            temporary.write_bytes(save(state, {_METADATA_KEY: self.spec.model_dump_json()}))

    @torch.inference_mode()
    def __call__(self, rgb: np.ndarray | None, thermal: np.ndarray | None) -> Result:
        """Segment a registered pair, of which one image may be None."""
        view = self.extract_patches(rgb, thermal)
        stacked = concatenate_camera_features(view.features)
        features = torch.from_numpy(stacked)[None].to(self.device)
        pixels = torch.from_numpy(view.pixels).permute(2, 0, 1)[None].to(self.device)
        height, width = next(image.shape[:2] for image in (rgb, thermal) if image is not None)
        logits = self.head(features, pixels).contiguous().cpu().numpy()
        return Result([logits], Letterbox((height, width), (height, width)), align_corners=False)

    def extract_patches(
        self,
        rgb: np.ndarray | None,
        thermal: np.ndarray | None,
        cache_directory: Path | None = None,
    ) -> PatchView:
        """Compute the patch features of the cameras that the teacher was fitted on.

        If `cache_directory` is set, the features are cached there.

        Raises:
            UserError: The frame has none of those cameras.
        """
        rgb, thermal = rgb if self.spec.rgb else None, thermal if self.spec.thermal else None
        if rgb is None and thermal is None:
            raise UserError(f"the teacher needs {'an RGB' if self.spec.rgb else 'a thermal'} image")
        inputs = preprocess_for_teacher(rgb, thermal, self.spec.size)
        images = inputs.rgb, inputs.thermal
        extract = self.backbone.extract_features
        features = [None if image is None else extract(image, cache_directory) for image in images]
        rows, columns = next(f.shape[1:] for f in features if f is not None)
        pixels = np.zeros((*inputs.letterbox.content, 4), np.uint8)
        if inputs.rgb is not None:
            pixels[:, :, :3] = inputs.rgb
        if inputs.thermal is not None:
            pixels[:, :, 3] = inputs.thermal
        return PatchView(features, cv2.resize(pixels, (PATCH_SIZE * columns, PATCH_SIZE * rows)))


def concatenate_camera_features(features: list[np.ndarray | None]) -> np.ndarray:
    """Concatenate the cameras' CxHxW `features` by channel, with zeros for a missing camera."""
    zeros = np.zeros_like(next(array for array in features if array is not None))
    return np.concatenate([zeros if array is None else array for array in features])
