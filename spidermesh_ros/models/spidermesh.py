"""SpiderMesh (Fan et al., arXiv 2303.08692): two encoders with demand-guided feature fusion."""

from typing import Literal

from torch import Tensor, nn

from spidermesh_ros.models.encoders import Encoder
from spidermesh_ros.models.fusion import FusionType, create_fusion
from spidermesh_ros.models.network import Network, Prediction
from spidermesh_ros.models.srm import SRM, SRMShape
from spidermesh_ros.utils.schema import Schema


class SpiderMeshOptions(Schema):
    """The paper's ablations: the fusion, and which encoder provides a decoder's skip features."""

    fusion: FusionType = "dtm"
    skips: Literal["none", "own", "other", "both"] = "both"


class SpiderMesh(Network):
    """An RGB and a thermal encoder, fused after each stage, and an SRM decoder for each.

    With `single_srm`, the main head decodes the sum of both branches with one SRM. The thermal SRM
    is then used only by the auxiliary head, and deployment removes it.
    """

    def __init__(
        self,
        rgb_encoder: Encoder,
        thermal_encoder: Encoder,
        class_count: int,
        options: SpiderMeshOptions,
        srm: SRMShape,
        single_srm: bool = False,
    ) -> None:
        super().__init__()
        self.align_corners = srm.align_corners
        self.single_srm = single_srm
        self._runs_auxiliary_head = True
        self.skips = options.skips
        channels = rgb_encoder.channels
        skip_channels = () if self.skips == "none" else channels[-4:-1]
        self.feature_widths = (channels[-1], srm.output_width, *channels[-4:-1])
        self.rgb_encoder = rgb_encoder
        self.thermal_encoder = thermal_encoder
        self.fusions = nn.ModuleList(create_fusion(options.fusion, width) for width in channels)
        self.rgb_srm = SRM(channels[-1], skip_channels, srm)
        self.thermal_srm: SRM | None = SRM(channels[-1], skip_channels, srm)
        self.classifier = nn.Conv2d(srm.output_width, class_count, 1)
        self.auxiliary_classifier: nn.Conv2d | None = nn.Conv2d(srm.output_width, class_count, 1)

    def drop_auxiliary_head(self) -> None:
        """Remove the modules that only the auxiliary head uses."""
        self.auxiliary_classifier = None
        if self.single_srm:
            self.thermal_srm = None

    def disable_auxiliary_head(self) -> None:
        """Skip and freeze the modules that only the auxiliary head uses."""
        self._runs_auxiliary_head = False
        for module in (self.auxiliary_classifier, self.single_srm and self.thermal_srm):
            if module:
                module.requires_grad_(False)

    def predict(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Return both heads' logits at stride 4, the demand maps, and the features."""
        assert thermal is not None, "a missing thermal image must be passed as zeros"
        rgb_stages, thermal_stages, demands = [], [], []
        for rgb_stage, thermal_stage, fusion in zip(
            self.rgb_encoder.stages, self.thermal_encoder.stages, self.fusions, strict=True
        ):
            rgb_stages.append(rgb_stage(rgb))
            thermal_stages.append(thermal_stage(thermal))
            rgb, thermal, stage_demands = fusion(rgb_stages[-1], thermal_stages[-1])
            if stage_demands:
                demands.append(stage_demands)

        rgb_skips, thermal_skips = self._select_skips(rgb_stages[-4:-1], thermal_stages[-4:-1])
        auxiliary = self.auxiliary_classifier if self._runs_auxiliary_head else None
        thermal_srm = self.thermal_srm if auxiliary or not self.single_srm else None
        thermal_decoded = thermal_srm(thermal, thermal_skips) if thermal_srm else None
        deepest = rgb + thermal
        if self.single_srm:
            decoded = self.rgb_srm(deepest, rgb_skips)
        else:
            decoded = self.rgb_srm(rgb, rgb_skips) + thermal_decoded
        return Prediction(
            logits=self.classifier(decoded),
            auxiliary_logits=auxiliary(thermal_decoded) if auxiliary else None,
            demand_rgb=[pair[0] for pair in demands],
            demand_thermal=[pair[1] for pair in demands],
            features=[deepest, decoded, *rgb_skips],
        )

    def _select_skips(
        self, rgb: list[Tensor], thermal: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if self.skips == "both":
            summed = [r + t for r, t in zip(rgb, thermal, strict=True)]
            return summed, summed
        return (thermal, rgb) if self.skips == "other" else (rgb, thermal)
