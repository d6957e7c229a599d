"""Training of the context branch of `spidermesh-large` on a frozen `spidermesh-small`."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.models.model_file import ADDED_CLASSES, FOLDED_CLASSES, ModelSpec
from spidermesh_ros.models.network import Network, Prediction
from spidermesh_ros.models.spidermesh import SpiderMesh
from spidermesh_ros.models.spidermesh_large import SpiderMeshLarge

_DEFAULT_WEIGHT = 0.5
_CHANNEL_DROPOUT = 0.1


def derive_large_spec(start: ModelSpec, spec: ModelSpec, weights: Mapping[str, float]) -> ModelSpec:
    """Return `spec`, the new model's, with the architecture `spidermesh-large`.

    Raises:
        UserError: The model `start` is not a plain `spidermesh-small` with the classes of `spec`,
            or a key of `weights` is not a class.
    """
    names = [entry.name for entry in spec.classes]
    is_plain = not {ADDED_CLASSES, FOLDED_CLASSES} & spec.options.keys()
    has_same_classes = names == [entry.name for entry in start.classes]
    if not (start.architecture == "spidermesh-small" and is_plain and has_same_classes):
        raise UserError(
            "model.add_context needs a spidermesh-small as model.start_from, with the same classes "
            "as the new model and no added or folded ones"
        )
    for name in weights:
        if name not in names:
            raise create_choice_error("class in model.context_weights", name, names)
    return spec.replace_fields(architecture="spidermesh-large")


def freeze_all_but_context(network: Network) -> None:
    """Freeze the weights and BatchNorm statistics of `network`, except its context branch's."""
    assert isinstance(network, SpiderMeshLarge)
    network.eval().requires_grad_(False).disable_auxiliary_head()
    network.context_decoder.train().requires_grad_()
    network.context_classifier.requires_grad_()


def predict_context_heads(network: Network, rgb: Tensor, thermal: Tensor) -> Prediction:
    """Return the context branch's logits, and their mean with the CNN's as the auxiliary logits.

    The branch must also predict alone, since the CNN rarely errs on its own training data.
    """
    assert isinstance(network, SpiderMeshLarge)
    cnn = SpiderMesh.predict(network, rgb, thermal)
    context = F.dropout2d(network.extract_context(rgb, thermal), _CHANNEL_DROPOUT)
    logits = network.context_classifier(network.context_decoder(context, *cnn.features[2:4]))
    return replace(cnn, logits=logits, auxiliary_logits=(logits + cnn.logits) / 2)


def weight_classifiers(
    state: Mapping[str, Tensor], spec: ModelSpec, weights: Mapping[str, float]
) -> dict[str, Tensor]:
    """Return `state` with both classifiers scaled, so that their sum is a weighted mean.

    `weights` has the context branch's weight by class name. The default is 0.5.
    """
    context = torch.tensor([weights.get(entry.name, _DEFAULT_WEIGHT) for entry in spec.classes])
    scaled = dict(state)
    for key in ("context_classifier.weight", "classifier.weight", "classifier.bias"):
        factors = context if key.startswith("context") else 1 - context
        # Softmax ignores a term that all classes share, but only until they are scaled unequally.
        centred = state[key] - state[key].mean(0)
        scaled[key] = centred * factors.view(-1, *[1] * (centred.ndim - 1))
    return scaled
