"""The `spidermesh` node: the lifecycle and the parameters around `LivePipeline`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.parameter import Parameter

from spidermesh_ros.errors import Problem, ProblemCode, UserError, describe_error
from spidermesh_ros.ros.diagnostics import Diagnostics, forward_log_to_rosout
from spidermesh_ros.ros.live_pipeline import LivePipeline
from spidermesh_ros.ros.monitored_publishers import MonitoredPublishers
from spidermesh_ros.ros.parameters import apply_parameters, declare_settings
from spidermesh_ros.ros.session import open_ros_session
from spidermesh_ros.ros.subscriptions import import_message_filters
from spidermesh_ros.ros.worker import Failure, ModelLoader
from spidermesh_ros.settings import FIXED_WHILE_ACTIVE, MODEL_SETTINGS
from spidermesh_ros.utils import allocator

_UPDATE_PERIOD = 0.1  # seconds
_LOAD_FAILURE_DISPLAY_TIME = 30.0  # seconds


class SegmentationNode(LifecycleNode):
    """The lifecycle node. It has a model while configured, and subscriptions while active."""

    def __init__(self) -> None:
        super().__init__("spidermesh")
        self.settings = declare_settings(self)
        self._last_error: str | None = None  # why the last transition failed
        self._logs_failures = True
        self._outputs = MonitoredPublishers(self)
        self._diagnostics = Diagnostics(self)
        self._loader: ModelLoader | None = None
        self._live: LivePipeline | None = None
        self._reload = False
        self._is_finalized = False
        self._load_failure: Failure | None = None
        service = self._service_change_state
        service.callback = partial(self._handle_transition_request, service.callback)
        self.add_on_set_parameters_callback(self._handle_parameter_change)
        # A steady clock, so that a paused simulator or bag does not pause the camera timeouts.
        clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(_UPDATE_PERIOD, self._update_state, clock=clock)

    def on_configure(self, state: Any) -> TransitionCallbackReturn:
        """Load the model."""
        return self._run_transition(self._load_model)

    def on_activate(self, state: Any) -> TransitionCallbackReturn:
        """Subscribe to the cameras and start the threads."""
        return self._run_transition(self._start_pipeline)

    def on_deactivate(self, state: Any) -> TransitionCallbackReturn:
        """Stop the threads and unsubscribe."""
        return self._run_transition(self._stop_pipeline)

    def on_cleanup(self, state: Any) -> TransitionCallbackReturn:
        """Release the model."""
        return self._run_transition(self.release_resources)

    def on_shutdown(self, state: Any) -> TransitionCallbackReturn:
        """Release all resources, and finalize the node."""
        self._is_finalized = True
        return self._run_transition(self.release_resources)

    on_error = on_cleanup

    def _handle_transition_request(self, change: Callable, request: Any, response: Any) -> Any:
        """Before Kilted, rclpy raises out of `spin` for an invalid transition; catch that."""
        try:
            return change(request, response)
        except RuntimeError:
            requested = request.transition.label or request.transition.id
            self.get_logger().error(f"transition {requested} is not possible while {self._state}")
            response.success = False
            return response

    @property
    def _state(self) -> str:
        """The lifecycle state, for which rclpy has no public accessor."""
        if self._loader:
            return "active" if self._live else "inactive"
        return "finalized" if self._is_finalized else "unconfigured"

    def run_autostart(self) -> None:
        """Configure and activate. No manager will retry, so a failure raises a UserError."""
        self._logs_failures = False
        for transition in (self.trigger_configure, self.trigger_activate):
            if transition() != TransitionCallbackReturn.SUCCESS:
                raise UserError(str(self._last_error))
        self._logs_failures = True

    def release_resources(self) -> None:
        """Stop the pipeline, unload the model and return its memory to the system."""
        self._stop_pipeline()
        if self._loader:
            self._loader.close()
            self._loader = None
            allocator.release_memory()

    def _run_transition(self, step: Callable[[], None]) -> TransitionCallbackReturn:
        try:
            step()
        except Exception as error:  # noqa: BLE001 - rclpy would discard it silently
            is_user_error = isinstance(error, UserError)
            self._last_error = describe_error(error) if is_user_error else repr(error)
            if self._logs_failures:
                self.get_logger().error(self._last_error)
            return TransitionCallbackReturn.FAILURE
        self._last_error = None
        return TransitionCallbackReturn.SUCCESS

    def _load_model(self) -> None:
        if conflict := self.settings.thermal_conflict:
            raise UserError(conflict)
        if self.settings.sync_policy != "nearest":
            import_message_filters()
        self._loader, self._reload = ModelLoader(self.settings), False
        self._announce_model(self._loader)

    def _announce_model(self, loader: ModelLoader) -> None:
        self._load_failure = None
        self._outputs.publish_classes(loader.segmenter.spec.classes)
        backend = loader.segmenter.backend
        self.get_logger().info(
            f"{loader.settings.model} is ready: {backend.name} on {backend.device}, "
            f"in {backend.precision}"
        )

    def _start_pipeline(self) -> None:
        assert self._loader is not None
        self._live = LivePipeline(self, self._outputs, self._loader, self.settings)

    def _stop_pipeline(self) -> None:
        if self._live:
            self._live.close()
            self._live = None

    def _handle_parameter_change(self, parameters: list[Parameter]) -> SetParametersResult:
        try:
            settings = apply_parameters(self.settings, parameters)
            for name in FIXED_WHILE_ACTIVE if self._live else ():
                if getattr(settings, name) != getattr(self.settings, name):
                    raise UserError(f"deactivate the node to change {name}")
        except Exception as error:  # noqa: BLE001 - an uncaught exception would end the node
            return SetParametersResult(successful=False, reason=describe_error(error))
        self.settings = settings
        # Setting the same path again reloads a file that was replaced.
        self._reload |= any(p.name in ("model", "registration", "body_mask") for p in parameters)
        return SetParametersResult(successful=True)

    def _update_state(self) -> None:
        model_values, error = {}, self._last_error
        problems = [Problem(ProblemCode.TRANSITION_FAILED, error)] if error else []
        if loader := self._loader:
            self._update_model(loader)
            backend = loader.segmenter.backend
            model_values = {
                "model": loader.settings.model,
                "backend": backend.name,
                "device": backend.device,
                "precision": backend.precision,
                "registration": loader.segmenter.camera_setup.registration.setting,
                "working_distance": str(loader.settings.working_distance),
            }
            if conflict := self.settings.thermal_conflict:
                problems.append(Problem(ProblemCode.THERMAL_SETTINGS, conflict))
            if self._live:
                self._live.apply_settings(loader, self.settings)
        failure = self._load_failure
        if failure and time.monotonic() - failure.time < _LOAD_FAILURE_DISPLAY_TIME:
            message = f"the previous model is still in use: {failure.message}"
            problems.append(Problem(ProblemCode.MODEL_LOAD_FAILED, message))
        self._diagnostics.publish_report(self._state, self._live, model_values, problems)

    def _update_model(self, loader: ModelLoader) -> None:
        reload, self._reload = self._reload, False
        try:
            if loader.update_model(self.settings, reload):
                self._announce_model(loader)
        except UserError as error:
            self._load_failure = Failure(time.monotonic(), str(error))
            # Revert the parameters too, so that they never name a model that is not in use.
            loaded = {name: getattr(loader.settings, name) for name in MODEL_SETTINGS}
            reverted = [n for n in MODEL_SETTINGS if loaded[n] != getattr(self.settings, n)]
            self.set_parameters_atomically([Parameter(n, value=loaded[n]) for n in reverted])
            self.settings, self._reload = self.settings.model_copy(update=loaded), False


def run_node(arguments: Sequence[str]) -> None:
    """Run the node with the ROS `arguments` until a signal; a failed start is a UserError."""
    allocator.limit_malloc_arenas()
    with open_ros_session(arguments) as session:
        node = SegmentationNode()
        try:
            with forward_log_to_rosout(node):
                if node.settings.autostart:
                    node.run_autostart()
                session.spin(node)
        finally:
            node.release_resources()
            node.destroy_node()
