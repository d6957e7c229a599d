"""The age limit on results and the detection of stalled outputs, on a simulated clock."""

import pytest

from spidermesh_ros.errors import ProblemCode, Suggestion
from spidermesh_ros.pipeline.output_monitor import RESULTS, OutputMonitor


@pytest.fixture
def monitor():
    monitor = OutputMonitor()
    monitor.max_age = 1.0
    return monitor


def process_frame(monitor, arrival, latency=0.1):
    monitor.add_input(arrival)
    return monitor.add_result(round(arrival * 1e9), arrival, arrival + latency)


def test_stale_result_is_rejected_and_reported_until_results_are_fresh(monitor):
    assert process_frame(monitor, 10)
    assert not process_frame(monitor, 11, latency=1.5)
    (problem,) = monitor.find_problems(12.5, has_other_cause=False)
    assert problem.code is ProblemCode.STALE_RESULTS
    assert problem.suggestion == Suggestion("max_result_age", "3")
    assert (monitor.stale_count, monitor.find_stalled_outputs(12.5)) == (1, [RESULTS])
    assert process_frame(monitor, 13)
    assert not monitor.find_stalled_outputs(20)
    assert not list(monitor.find_problems(20, has_other_cause=False))


def test_each_message_has_age_of_its_own_frame(monitor):
    for arrival in (10, 10.5):
        process_frame(monitor, arrival)
    assert not monitor.accept_message(10 * 10**9, 11.2, "scan")
    assert monitor.accept_message(105 * 10**8, 11.2, "scan")


def test_zero_disables_age_limit_but_not_stall_detection(monitor):
    monitor.max_age = 0
    assert process_frame(monitor, 10, latency=100)
    monitor.add_input(200)
    assert [monitor.find_stalled_outputs(now) for now in (205, 211)] == [[], [RESULTS]]


def test_output_that_stops_while_frames_arrive_is_named(monitor):
    process_frame(monitor, 10)
    monitor.accept_message(10 * 10**9, 10.1, "scan")
    for arrival in (10.5, 11, 11.5, 12):
        process_frame(monitor, arrival)
    (problem,) = monitor.find_problems(12.1, has_other_cause=False)
    assert (problem.code, "scan" in problem.message) == (ProblemCode.OUTPUT_STALLED, True)
    assert not list(monitor.find_problems(12.1, has_other_cause=True))
    monitor.retain_outputs([])
    assert not monitor.find_stalled_outputs(12.1)


def test_rate_limit_and_input_pause_are_no_stall(monitor):
    monitor.max_rate = 0.25
    monitor.add_input(10)
    assert [monitor.find_stalled_outputs(now) for now in (14.5, 15.5)] == [[], [RESULTS]]
    monitor.reset_timeouts()
    assert not monitor.find_stalled_outputs(30)
