"""Helpers that several files of node tests share."""

import importlib.util

import pytest
from diagnostic_msgs.msg import DiagnosticArray


def require_package(package):
    missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(missing, reason=f"requires {package}, which the ROS wheels lack")


def subscribe_modes(harness):
    return harness.subscribe_topic(
        "spidermesh/status", DiagnosticArray, keep=lambda m: m.status[0].message
    )
