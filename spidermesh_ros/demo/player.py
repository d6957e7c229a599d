"""A node that simulates both cameras, from the synthetic street or a data set's frames."""

import time
from collections.abc import Iterable

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from spidermesh_ros.ros.messages import create_header, create_image_message
from spidermesh_ros.ros.session import Session
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, HEIGHT, WIDTH
from spidermesh_ros.synthetic.scene import Street

_FRAME_ID = "camera"
_RESEND_INTERVAL = 1.0  # seconds
_SEQUENCE_PERIOD = 16.0  # seconds
# Training generates its streets from seeds of 1 and above, so this one is held out.
_STREET = Street(seed=0)
# The RGB image, the thermal image and the ground-truth labels.
Images = tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]


def render_demo_frame(elapsed: float) -> Images:
    """Render the demo sequence at `elapsed` seconds, without labels.

    The sequence loops through day, glare and night. Each camera drops out once, for 2 s, during
    which its image is None.
    """
    phase = elapsed % _SEQUENCE_PERIOD
    daylight = float(np.interp(phase, (8, 9.5, 15, 16), (1, 0, 0, 1)))
    glare = float(np.interp(phase, (4.5, 5.5, 7.5, 8.5), (0, 1, 1, 0)))
    rgb, thermal, _ = _STREET.render_view(elapsed, daylight, glare)
    return None if 12 <= phase < 14 else rgb, None if 2 <= phase < 4 else thermal, None


class Player(Node):
    """A node that publishes camera images at `rate` Hz until `session` shuts down."""

    def __init__(self, session: Session, rate: float) -> None:
        super().__init__("camera_player")
        self._session = session
        self._period = 1 / rate
        self._image_publishers = [
            self.create_publisher(Image, topic, 5)
            for topic in ("rgb/image", "thermal/image", "truth/labels")
        ]

    def wait_for_subscribers(self, count: int) -> None:
        """Block until the RGB topic has at least `count` subscribers."""
        self._session.spin(
            self, lambda: self._image_publishers[0].get_subscription_count() >= count
        )
        self._session.sleep(0.5)  # Discovery matches the other topics at about the same time.

    def play_street(self) -> None:
        """Publish the demo sequence and the RGB camera_info in real time, until shutdown."""
        info_publisher = self.create_publisher(CameraInfo, "rgb/camera_info", 5)
        info = CameraInfo(height=HEIGHT, width=WIDTH, distortion_model="plumb_bob", d=[0.0] * 5)
        info.k, info.r = CAMERA_MATRIX, np.eye(3).ravel()
        info.p = np.c_[np.reshape(CAMERA_MATRIX, (3, 3)), np.zeros(3)].ravel()
        started = time.monotonic()
        while self._session.sleep((started - time.monotonic()) % self._period):
            images = render_demo_frame(time.monotonic() - started)
            stamp = self._publish_images(images, "")
            if images[0] is not None:
                info.header = create_header(stamp, _FRAME_ID)
                info_publisher.publish(info)

    def play_frames(self, frames: Iterable[tuple[str, Images]]) -> None:
        """Publish each (name, images) of `frames`, resending it until the node's status arrives.

        Waiting for the status ensures that a slow model skips no frame.
        """
        acknowledged: set[int] = set()

        def on_status(message: DiagnosticArray) -> None:
            acknowledged.add(get_stamp_nanoseconds(message.header))

        self.create_subscription(DiagnosticArray, "spidermesh/status", on_status, 10)
        for name, images in frames:
            started, sent = time.monotonic(), set[int]()
            acknowledged.clear()
            while not sent & acknowledged:
                sent.add(self._publish_images(images, name))
                deadline = time.monotonic() + _RESEND_INTERVAL
                if not self._session.spin(
                    self,
                    lambda: sent & acknowledged or time.monotonic() > deadline,  # noqa: B023
                ):
                    return
            self._session.sleep(started + self._period - time.monotonic())

    def _publish_images(self, images: Images, name: str) -> int:
        """Publish `images`, with `name` as the labels' frame_id; return the stamp in ns."""
        stamp = self.get_clock().now().to_msg()
        headers = [Header(stamp=stamp, frame_id=id_) for id_ in (_FRAME_ID, _FRAME_ID, name)]
        for publisher, image, header in zip(self._image_publishers, images, headers, strict=True):
            if image is not None:
                publisher.publish(create_image_message(image, header))
        return get_stamp_nanoseconds(headers[0])
