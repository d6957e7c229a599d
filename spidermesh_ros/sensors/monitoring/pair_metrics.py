"""The measurements of one RGB-thermal pair, on which the consistency monitor decides."""

from functools import cached_property

import numpy as np

from spidermesh_ros.media.pixels import is_coloured
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.frames import Camera, Pair
from spidermesh_ros.sensors.monitoring import image_metrics
from spidermesh_ros.sensors.monitoring.alignment import THUMBNAIL_SIDE, Correlation
from spidermesh_ros.sensors.monitoring.image_metrics import SHARPNESS_SIDE, Sharpness, Thumbnail

LOW_DETAIL, _CLEAR_DETAIL = 0.4, 1.0  # values of `Sharpness.detail`
_SHARP_RATIO = 1.75  # a value of `Sharpness.ratio`
_MIN_BRIGHTNESS = 45  # the mean grey level of a lit scene
_DECISIVE_SPOTS = 1.8  # above this, spots count even where the top of the image is warmer


class PairMetrics:
    """The sharpness, brightness, polarity and edge correlation of one sampled pair."""

    def __init__(self, pair: Pair, camera_setup: CameraSetup) -> None:
        rgb, thermal = pair.images
        self.time = pair.reference_frame.arrival
        self.size = pair.reference_frame.image.shape[:2]
        self.sharpness: dict[Camera, Sharpness] = {}
        self.is_lit = False
        self.correlation: Correlation | None = None  # None unless both cameras show the scene
        body = camera_setup.body_mask.resize_mask(self.size) if camera_setup.body_mask else None
        if rgb is not None and (thumbnail := self._measure_sharpness("rgb", rgb, body)):
            self.is_lit = thumbnail.grey[thumbnail.valid].mean() >= _MIN_BRIGHTNESS
        if thermal is not None:
            self._measure_sharpness(
                "thermal", thermal, camera_setup.get_thermal_body_mask(thermal.shape)
            )
        if (
            rgb is None
            or thermal is None
            or camera_setup.registration.find_size_error(thermal.shape, self.size)
        ):
            return
        registered, unseen = camera_setup.register_thermal(thermal, self.size)
        ignored = unseen if body is None else body if unseen is None else body | unseen
        self._rgb = Thumbnail.from_image(rgb, THUMBNAIL_SIDE, body)
        self._thermal = Thumbnail.from_image(registered, THUMBNAIL_SIDE, ignored)
        self._is_8_bit = thermal.dtype == np.uint8
        self.may_be_swapped = self._is_8_bit and not is_coloured(rgb)
        if self._rgb.is_usable and self._thermal.is_usable:
            self.correlation = Correlation(self._rgb, self._thermal)

    def is_sharp(self, camera: Camera) -> bool:
        """Return whether the camera's image has both steep edges and clear detail."""
        ratio, detail = self.sharpness.get(camera, (0, 0))
        return ratio >= _SHARP_RATIO and detail >= _CLEAR_DETAIL

    @cached_property
    def _polarity(self) -> image_metrics.Polarity:
        return image_metrics.measure_polarity(self._thermal)

    @property
    def black_hot_score(self) -> float:
        """A score that is positive if the thermal image is more likely black-hot than white-hot."""
        if self.sharpness.get("thermal", (0, 0))[1] < LOW_DETAIL:
            return 0
        spots, total = self._polarity.hot_spot_score, self._polarity.total
        # Raw counts seldom have a palette, so a warm ceiling alone must not flag them.
        total = total if self._is_8_bit else max(total, spots)
        return -min(total, spots + _DECISIVE_SPOTS) if spots < -_DECISIVE_SPOTS else -total

    @cached_property
    def swap_score(self) -> float:
        """A score that is positive if the RGB input resembles thermal more than the other does."""
        if not self.may_be_swapped:
            return -np.inf
        thermal, rgb = map(image_metrics.score_visible_spectrum, (self._thermal, self._rgb))
        # Black-hot thermal has a bright sky too, but small dark spots, which daylight seldom has.
        if (
            self._polarity.hot_spot_score > -1
            and image_metrics.measure_polarity(self._rgb).total > 0
        ):
            return thermal - rgb
        return min(thermal - rgb, 0)

    def _measure_sharpness(
        self, camera: Camera, image: np.ndarray, ignored: np.ndarray | None
    ) -> Thumbnail | None:
        thumbnail = Thumbnail.from_image(image, SHARPNESS_SIDE, ignored)
        if not thumbnail.is_usable:
            return None
        self.sharpness[camera] = image_metrics.measure_sharpness(thumbnail)
        return thumbnail
