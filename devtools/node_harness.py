"""A harness that runs the node in a subprocess, with cameras and subscribers in this one."""

import contextlib
import itertools
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.srv import GetParameters, SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from devtools.samples import SMALL, SPIDERMESH, render_frame
from spidermesh_ros.ros.messages import create_image_message, get_status_values
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE

RELIABLE, BEST_EFFORT = ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT
POSED = {"camera_pose": ",".join(map(str, CAMERA_POSE))}
QUICK = {"input_height": SMALL[0], "input_width": SMALL[1], "device": "cpu"}
# Tests run on loaded machines, and many repeat one frame.
UNTIMED = {"max_result_age": 0.0, "freeze_timeout": 0.0}


def create_header(stamp, frame_id):
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = divmod(round(stamp * 1e9), 10**9)
    return header


class NodeHarness(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.process = None
        self._counter = itertools.count()
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory())) / "node.log"
        self._context = rclpy.Context()
        rclpy.init(args=[], context=self._context)
        self.callback(self._context.shutdown)
        self.node = rclpy.create_node("harness", context=self._context)
        self.callback(self.node.destroy_node)
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self.cameras = {}
        self.reports = self.subscribe_topic("/diagnostics", DiagnosticArray)

    def spawn_process(self, command, **environment):
        with self._log.open("a") as log:
            self.process = process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | environment
            )
        self.callback(process.wait, 60)
        self.callback(process.send_signal, 2)

    def start_node(self, *ros_arguments, state="active", base=QUICK, **parameters):
        settings = [f"{name}:={value}" for name, value in (UNTIMED | base | parameters).items()]
        flags = [part for setting in settings for part in ("-p", setting)]
        self.spawn_process([*SPIDERMESH, "node", "--ros-args", *flags, *ros_arguments])
        self.wait_until(lambda: self.report.get("state") == state, 180)

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def report(self):
        """The node's latest diagnostics."""
        if not self.reports:
            return {}
        status = self.reports[-1].status[0]
        return get_status_values(status) | {"level": status.level, "message": status.message}

    def subscribe_topic(self, topic, message_type=Image, qos=None, keep=lambda message: message):
        received = []
        self.node.create_subscription(
            message_type,
            topic,
            lambda message: received.append(keep(message)),
            qos or QoSProfile(depth=100),
        )
        return received

    def create_camera(self, name, topic=None, reliability=RELIABLE, message_type=Image):
        qos = QoSProfile(depth=10, reliability=reliability)
        self.cameras[name] = self.node.create_publisher(message_type, topic or f"{name}/image", qos)

    def connect_cameras(self, reliability=RELIABLE):
        for name in ("rgb", "thermal"):
            self.create_camera(name, reliability=reliability)

    def publish_camera_info(self):
        """Publish the synthetic street's intrinsics, for 480x640 frames, at 1 Hz."""
        info = CameraInfo(height=480, width=640, distortion_model="plumb_bob", d=[0.0] * 5)
        info.k = CAMERA_MATRIX
        self.node.create_timer(
            1, partial(self.node.create_publisher(CameraInfo, "rgb/camera_info", 1).publish, info)
        )

    def create_frames(self, size=SMALL):
        frame = render_frame(next(self._counter) % 12, size)
        return {"rgb": frame.rgb, "thermal": frame.thermal}

    def send_images(self, images, stamp=None, thermal_lag=0.0):
        stamp = time.time() if stamp is None else stamp
        for name, image in images.items():
            if image is not None and name in self.cameras:
                header = create_header(stamp - thermal_lag * (name == "thermal"), f"{name}_optical")
                self.cameras[name].publish(create_image_message(image, header))

    def play_frames(self, until, thermal_lag=0.0, **replacements):
        """Publish both cameras at 20 Hz until `until()` is true; `replacements` override images."""
        self.repeat_until(
            lambda: self.send_images(self.create_frames() | replacements, thermal_lag=thermal_lag),
            until,
        )

    def repeat_until(self, action, until, period=0.05, timeout=60):
        deadline = time.monotonic() + timeout
        while not until():
            assert time.monotonic() < deadline, f"timed out\n{self.report}\n{self.log}"
            assert self.process is None or self.process.poll() is None, self.log
            action()
            self.spin_for(period)

    def wait_until(self, until, timeout=60):
        self.repeat_until(lambda: None, until, 0.01, timeout)

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            self._executor.spin_once(remaining)

    def call_service_async(self, service_type, service, **fields):
        """Call the node's `service` with the request `fields`, and return the future."""
        client = self.node.create_client(service_type, f"spidermesh/{service}")
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**fields))
        future.add_done_callback(lambda _: self.node.destroy_client(client))
        return future

    def call_service(self, service_type, service, **fields):
        future = self.call_service_async(service_type, service, **fields)
        self.wait_until(future.done, 180)
        return future.result()

    def change_state(self, name):
        change = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
        return self.call_service(ChangeState, "change_state", transition=change).success

    def set_parameter(self, name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call_service(SetParameters, "set_parameters", parameters=parameters).results[0]

    def get_parameter(self, name):
        return self.call_service(GetParameters, "get_parameters", names=[name]).values[0]
