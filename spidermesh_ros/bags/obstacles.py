"""The geometry stage on a recording, fed from the bag's camera_info, TF, lidar and depth."""

from collections.abc import Collection
from itertools import islice
from typing import Any

from spidermesh_ros.bags.reader import Bag
from spidermesh_ros.bags.sensor_topics import SensorTopics
from spidermesh_ros.bags.writer import create_message
from spidermesh_ros.pipeline.geometry_stage import TF_TIMEOUT, GeometryInput, GeometryStage
from spidermesh_ros.settings import Settings

# A live node receives messages during inference, such as the frame's own depth image.
_LOOK_AHEAD = 10**8  # nanoseconds
# This many messages are read in advance, since they may be recorded after the first frames.
_PRELOAD_COUNTS = {"camera_info": 1, "tf_static": 100}


class BagGeometry:
    """Run `GeometryStage` for the output `topics`, reading the sensors up to each result's time.

    All times are recording times in nanoseconds.
    """

    def __init__(
        self, bag: Bag, sensors: SensorTopics, rgb: str, settings: Settings, topics: Collection[str]
    ) -> None:
        self.warnings: dict[str, str] = {}  # all that the node would have reported, by key
        self._outputs: list[tuple[str, Any]] = []
        self.stage = GeometryStage(create_message, lambda *item: self._outputs.append(item), rgb)
        self.stage.configure_outputs(settings, topics)
        self._inputs = sensors.resolve_topics(bag, rgb, topics)
        for topic, name in self._inputs.items():
            if name in _PRELOAD_COUNTS:
                for record in islice(bag.read_messages([topic]), _PRELOAD_COUNTS[name]):
                    self._add_record(record)
        self._messages = bag.read_messages(self._inputs)
        self._next_record = next(self._messages, None)

    def process_result(self, time: int, result: GeometryInput) -> list[tuple[str, Any]]:
        """Add the result of a pair recorded at `time`, and return each ready topic and message."""
        self._read_records_until(time + _LOOK_AHEAD)
        deadline = time + _LOOK_AHEAD + TF_TIMEOUT * 1e9
        while (record := self._next_record) and record[1] <= deadline:
            if not self.stage.is_transform_pending(result):
                break
            self._read_records_until(record[1])
        self.stage.add_input("result", result)
        return self._pop_outputs()

    def flush_outputs(self, time: int) -> list[tuple[str, Any]]:
        """Return the outputs that are still pending after the last result, recorded at `time`."""
        self._read_records_until(time + 10 * _LOOK_AHEAD)
        self.stage.flush_outputs()
        return self._pop_outputs()

    def _read_records_until(self, time: int) -> None:
        while self._next_record and self._next_record[1] <= time:
            self._add_record(self._next_record)
            self._next_record = next(self._messages, None)

    def _add_record(self, record: tuple[str, int, Any]) -> None:
        topic, _, message = record
        name = self._inputs[topic]
        if message is None:
            self.warnings[topic] = f"{topic} has messages that cannot be parsed; they are skipped"
        elif name in ("tf", "tf_static"):
            self.stage.transforms.add_transforms(message.transforms, static=name == "tf_static")
        else:
            self.stage.add_input(name, message)

    def _pop_outputs(self) -> list[tuple[str, Any]]:
        for problem in self.stage.problems:
            self.warnings[problem.key] = problem.format_text(as_option=True)
        outputs, self._outputs = self._outputs, []
        return outputs
