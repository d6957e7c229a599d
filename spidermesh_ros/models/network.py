"""The interface that every network provides to training and inference, and weight validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.layers import resize_like


@dataclass
class Prediction:
    """The outputs of a network; logits are NxCxHxW."""

    logits: Tensor
    auxiliary_logits: Tensor | None = None
    # One gate per DTM, finest first, each Nx1xHxW at its own stride.
    demand_rgb: list[Tensor] = field(default_factory=list)
    demand_thermal: list[Tensor] = field(default_factory=list)
    # The input of `AddedClasses`: the deepest feature map, then the others from fine to coarse.
    features: list[Tensor] = field(default_factory=list)


class Network(nn.Module):
    """The base class of networks, for normalized NCHW images. Subclasses implement `predict`."""

    align_corners: bool
    feature_widths: tuple[int, ...]
    folded_classes = 0  # the number of trailing classifier rows that merge into class 0

    def __init__(self) -> None:
        super().__init__()
        self.added = nn.ModuleList()  # each branch appends classes to the previous output

    def predict(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Return the classifier's outputs, before classes are folded or added."""
        raise NotImplementedError

    def predict_coarse(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Return the final classes' logits at the classifier's stride, for the fast back ends."""
        prediction = self.predict(rgb, thermal)
        heads = [h for h in (prediction.logits, prediction.auxiliary_logits) if h is not None]
        if self.folded_classes:
            heads = [_fold_classes(head, self.folded_classes) for head in heads]
        for added in self.added:
            heads = added(prediction.features, heads)
        auxiliary = heads[1] if len(heads) > 1 else None
        return replace(prediction, logits=heads[0], auxiliary_logits=auxiliary)

    def drop_auxiliary_head(self) -> None:
        """Remove the auxiliary head irreversibly, for deployment."""

    def disable_auxiliary_head(self) -> None:
        """Skip the auxiliary head during training, and keep its weights unchanged."""

    def forward(self, rgb: Tensor, thermal: Tensor | None = None) -> Prediction:
        """Return the prediction, with the logits upsampled to the size of `rgb`."""
        coarse = self.predict_coarse(rgb, thermal)
        logits = resize_like(coarse.logits, rgb, self.align_corners)
        auxiliary = coarse.auxiliary_logits
        if auxiliary is not None:
            auxiliary = resize_like(auxiliary, rgb, self.align_corners)
        return replace(coarse, logits=logits, auxiliary_logits=auxiliary)

    def compute_demand_maps(self, prediction: Prediction) -> list[Tensor]:
        """Return the mean RGB gate and the mean thermal gate; an empty list without DTM."""
        return [
            sum((resize_like(gate, gates[0], self.align_corners) for gate in gates[1:]), gates[0])
            / len(gates)
            for gates in (prediction.demand_rgb, prediction.demand_thermal)
            if gates
        ]


def _fold_classes(logits: Tensor, count: int) -> Tensor:
    """Remove the last `count` classes from `logits`, adding their probabilities to class 0."""
    background = torch.cat([logits[:, :1], logits[:, -count:]], dim=1)
    return torch.cat([background.logsumexp(1, keepdim=True), logits[:, 1:-count]], dim=1)


def validate_state_dict(
    state: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: object
) -> None:
    """Raise UserError, naming `source`, unless `state` has the keys and shapes of `expected`."""
    errors = [f"'{key}' is missing" for key in expected if key not in state]
    errors += [f"'{key}' is not expected" for key in state if key not in expected]
    errors += [
        f"'{key}' has shape {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
        for key, tensor in expected.items()
        if key in state and state[key].shape != tensor.shape
    ]
    if errors:
        suffix = f"; and {len(errors) - 4} more" if len(errors) > 4 else ""
        raise UserError(f"{source} does not fit the network: {'; '.join(errors[:4])}{suffix}")
