"""The frozen DINOv2 of `spidermesh-large`, whose published weights model files do not store."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.errors import UserError, describe_error, report_download_errors
from spidermesh_ros.models.model_file import compute_weights_checksum
from spidermesh_ros.utils.files import expand_user_path

WEIGHTS_VARIABLE = "SPIDERMESH_DINOV2_WEIGHTS"
STATE_PREFIX = "dinov2.vit."  # of its keys in a network's state_dict
_ARCHITECTURE = "vit_small_patch14_reg4_dinov2"
_REPOSITORY, _FILE_NAME = f"timm/{_ARCHITECTURE}.lvd142m", "model.safetensors"
_PUBLISHED_CHECKSUM = "7bbb6a2bb941468d5d1c568b8df3a82663e21d9f389fd300eaebc56dab5edae7"
_PATCH_SIZE = 14
_EMBEDDING_WIDTH = 384
_STRIDE = 16
_OUTPUT_BLOCKS = (5, 8, 11)


class Dinov2(nn.Module):
    """DINOv2-small with registers (Oquab et al., arXiv 2304.07193), as a feature extractor."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.vit: Any = timm.create_model(_ARCHITECTURE, num_classes=0).requires_grad_(False)
        self.channel_count = len(_OUTPUT_BLOCKS) * _EMBEDDING_WIDTH
        if pretrained:
            self.vit.load_state_dict(load_published_weights())

    def forward(self, images: Tensor) -> Tensor:
        """Return features at stride 16 for Nx3xHxW `images` with ImageNet's normalization."""
        vit = self.vit
        grid_size = [math.ceil(side / _STRIDE) for side in images.shape[2:]]
        resized_size = [_PATCH_SIZE * cell_count for cell_count in grid_size]
        patches = vit.patch_embed.proj(F.interpolate(images, resized_size, mode="bilinear"))
        # timm resizes the position embedding with antialiasing, which TensorRT does not support.
        positions = vit.pos_embed.unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        patches = patches + F.interpolate(positions, grid_size, mode="bilinear")
        prefix = torch.cat([vit.cls_token, vit.reg_token], 1).expand(len(images), -1, -1)
        tokens = torch.cat([prefix, patches.flatten(2).transpose(1, 2)], 1)
        outputs = []
        for index, block in enumerate(vit.blocks):
            tokens = block(tokens)
            if index in _OUTPUT_BLOCKS:
                outputs.append(vit.norm(tokens[:, prefix.shape[1] :]))
        return torch.cat(outputs, 2).unflatten(1, grid_size).permute(0, 3, 1, 2)


def load_published_weights() -> dict[str, Tensor]:
    """Return DINOv2's weights under timm's keys.

    They come from the file that SPIDERMESH_DINOV2_WEIGHTS names, else from the Hugging Face cache,
    else from a download into that cache. Raises UserError if they are unavailable or are not the
    published weights.
    """
    path = find_weights_file()
    expected = f"{_FILE_NAME} of huggingface.co/{_REPOSITORY}"
    try:
        weights = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not {expected}: {describe_error(error)[-100:]}") from None
    if not _are_published_weights(weights):
        raise UserError(f"{path} is not {expected}: the checksum of its weights differs")
    return weights


def remove_published_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a network's `state` without DINOv2's weights, if those are the published ones."""
    weights = {key: tensor for key, tensor in state.items() if key.startswith(STATE_PREFIX)}
    removed = weights if _are_published_weights(weights) else {}
    return {key: tensor for key, tensor in state.items() if key not in removed}


def restore_published_weights(state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Invert `remove_published_weights` for the `state` of a network that contains DINOv2."""
    if any(key.startswith(STATE_PREFIX) for key in state):
        return state
    return {**state, **{STATE_PREFIX + key: t for key, t in load_published_weights().items()}}


def _are_published_weights(weights: Mapping[str, Tensor]) -> bool:
    """Compare in float16, so that a copy in either precision is recognized."""
    # Adding 0 turns -0 into 0, as a trainer's weight averaging does.
    tensors = (weights[key].detach().cpu().half().add(0).numpy() for key in sorted(weights))
    return compute_weights_checksum(tensors) == _PUBLISHED_CHECKSUM


def find_weights_file() -> Path:
    """Return the path of DINOv2's weights, after downloading them if necessary."""
    if name := os.environ.get(WEIGHTS_VARIABLE):
        if not (path := expand_user_path(name)).is_file():
            raise UserError(f"{WEIGHTS_VARIABLE} is '{name}', which is not a file")
        return path
    # The cache is read first: without a network, the hub client would wait for its timeout.
    if isinstance(cached_path := try_to_load_from_cache(_REPOSITORY, _FILE_NAME), str):
        return Path(cached_path)
    remedy = f"set {WEIGHTS_VARIABLE} to a copy of its {_FILE_NAME}, or run an export of the model"
    with report_download_errors(f"DINOv2 from huggingface.co/{_REPOSITORY}", remedy):
        return Path(hf_hub_download(_REPOSITORY, _FILE_NAME))
