"""The adapter from a user's `torch.nn.Module` to the `Network` interface."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.encoders import Pretrained
from spidermesh_ros.models.factories import import_factory
from spidermesh_ros.models.network import Network, Prediction


class CustomNetwork(Network):
    """A user's network, with one head and no demand maps.

    Attributes:
        module: The result of `factory(class_count, **options)`.
        uses_thermal: Whether its `forward` takes a thermal image after the RGB image.
    """

    align_corners = False

    def __init__(
        self, name: str, class_count: int, options: Mapping[str, Any], pretrained: Pretrained
    ) -> None:
        """Call the factory `name`, passing `pretrained` if it has such a parameter.

        Raises:
            UserError: The factory is unavailable, rejects the arguments, or returns no module.
        """
        super().__init__()
        self._name, self._class_count = name, class_count
        factory, options = import_factory(name), dict(options)
        signature = inspect.signature(factory)
        if "pretrained" in signature.parameters or isinstance(pretrained, Path):
            options["pretrained"] = pretrained
        try:
            signature.bind(class_count, **options)
        except TypeError as error:
            raise UserError(f"cannot call {name}(class_count, **model.options): {error}") from None
        module = factory(class_count, **options)
        if not isinstance(module, nn.Module):
            raise UserError(f"{name} returned a {type(module).__name__}, not a torch.nn.Module")
        self.module = module
        others = list(inspect.signature(module.forward).parameters.values())[1:2]
        self.uses_thermal = any(
            p.name == "thermal" or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
            for p in others
        )

    @property
    def feature_widths(self) -> tuple[int, ...]:  # type: ignore[override]
        """Raise UserError, since a user's network exposes no features."""
        raise UserError(f"model.frozen and distill.features do not support {self._name}")

    def predict(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Run the module; raise UserError unless it returns logits for each class."""
        output = self.module(rgb, thermal) if self.uses_thermal else self.module(rgb)
        if isinstance(output, Mapping):  # torchvision and transformers
            output = output.get("out", output.get("logits"))
        elif isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor) or output.shape[1:-2] != (self._class_count,):
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UserError(
                f"{self._name} must return logits of shape Nx{self._class_count}xHxW, not {actual}"
            )
        return Prediction(output)
