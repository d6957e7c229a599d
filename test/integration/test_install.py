"""The package's pip and rosdep requirements, and its pickle guard on older torch releases."""

import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import setuptools
import torch
from packaging.requirements import Requirement
from safetensors.torch import save_file

from spidermesh_ros.errors import UserError
from spidermesh_ros.models.checkpoints import read_checkpoint
from spidermesh_ros.ros.dds import get_middleware_warning
from spidermesh_ros.settings import Settings

ROOT = Path(__file__).parents[2]
JETPACK_TORCHES = ["2.5.0a0+872d972e41.nv24.08", "2.6.0a0+ecf3bae40a.nv25.01"]
JETPACK_6 = {"platform_release": "5.15.148-tegra", "python_version": "3.10"}


@pytest.fixture
def package(monkeypatch):
    """The keyword arguments that setup.py passes to `setup`."""
    arguments = {}
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    return arguments


def is_version_allowed(package, name, version, machine):
    return all(
        requirement.specifier.contains(version, prereleases=True)  # as pip treats what is installed
        for requirement in map(Requirement, package["install_requires"])
        if requirement.name == name
        and (not requirement.marker or requirement.marker.evaluate(machine))
    )


def test_requirements_allow_jetpack_versions_and_upgrade_ubuntu_packaging(package):
    assert all(
        is_version_allowed(package, "torch", version, JETPACK_6) for version in JETPACK_TORCHES
    )
    assert is_version_allowed(package, "numpy", "1.26.1", JETPACK_6)
    assert not is_version_allowed(package, "numpy", "2.2.6", JETPACK_6)
    ubuntu = JETPACK_6 | {"platform_release": "6.8.0-40-generic"}
    assert is_version_allowed(package, "numpy", "2.2.6", ubuntu)
    assert not is_version_allowed(package, "packaging", "21.3", ubuntu)


def test_package_installs_only_own_modules_and_all_data_files(package):
    names = package["packages"]
    assert {name.split(".")[0] for name in names} == {"spidermesh_ros", "spidermesh_training"}
    directories = {name: Path(*name.split(".")) for name in names}
    shipped = {file for directory in directories.values() for file in directory.glob("*.py")}
    for name, patterns in package["package_data"].items():
        shipped |= {file for pattern in patterns for file in directories[name].glob(pattern)}
    present = {*Path("spidermesh_ros").rglob("*.*"), *Path("spidermesh_training").rglob("*.*")}
    assert {file for file in present if "__pycache__" not in file.parts} == shipped


@pytest.mark.parametrize("directory", ["training", "spidermesh_training"], ids=["zip", "sdist"])
def test_an_archive_without_the_link_has_the_same_packages(
    directory, package, monkeypatch, tmp_path
):
    expected = sorted(package["packages"])
    for name in ("spidermesh_ros", directory):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "setup.py"))
    assert sorted(package["packages"]) == expected
    assert package["package_dir"].get("spidermesh_training", "spidermesh_training") == directory


def test_rosdep_dependencies_cover_launched_packages():
    dependencies = {
        entry.text for entry in ElementTree.parse(ROOT / "package.xml").iter("exec_depend")
    }
    assert {
        "rviz2",
        "ros2bag",
        "rosbag2_storage_default_plugins",
        "rosbag2_storage_mcap",
    } <= dependencies


def test_every_parameter_is_a_launch_argument_of_its_type():
    # `ros2 launch` silently ignores an argument that the file does not use.
    source = (ROOT / "launch/spidermesh.launch.py").read_text()
    types = dict(re.findall(r'"(\w+)": \((str|int|float|bool),', source))
    expected = {name: type(value).__name__.replace("tuple", "str") for name, value in Settings()}
    assert types == expected | {"use_sim_time": "bool"}


@pytest.mark.parametrize("version", [*JETPACK_TORCHES, "2.5.1"])
def test_torch_before_2_6_rejects_pickle_checkpoints(version, monkeypatch, tmp_path):
    weights = {"bias": torch.ones(1)}
    torch.save(weights, tmp_path / "weights.pth")
    save_file(weights, tmp_path / "weights.safetensors")
    monkeypatch.setattr(torch, "__version__", version)
    assert read_checkpoint(tmp_path / "weights.safetensors") == weights
    with pytest.raises(UserError, match=r"2\.6 or newer"):
        read_checkpoint(tmp_path / "weights.pth")


def test_robot_profile_omits_torch_and_the_runtimes(package, monkeypatch):
    def list_requirement_names():
        runpy.run_path("setup.py")
        return {Requirement(text).name for text in package["install_requires"]}

    monkeypatch.delenv("SPIDERMESH_INSTALL", raising=False)
    default_names = list_requirement_names()
    monkeypatch.setenv("SPIDERMESH_INSTALL", "robot")
    assert {"torch", "timm", "openvino"} <= default_names - list_requirement_names()
    monkeypatch.setenv("SPIDERMESH_INSTALL", "robto")
    with pytest.raises(SystemExit, match="'default' or 'robot'"):
        list_requirement_names()


def test_documented_numpy_limit_applies_only_where_numpy_1_has_wheels():
    limits = re.findall(r'"(numpy<2[^"]*)"', (ROOT / "docs/install.md").read_text())
    assert limits
    for marker in (Requirement(limit).marker for limit in limits):
        applies = [marker.evaluate({"python_version": v}) for v in ("3.10", "3.12", "3.14")]
        assert applies == [True, True, False]


def test_only_rmw_zenoh_gets_a_middleware_warning():
    assert "rmw_zenohd" in get_middleware_warning({"RMW_IMPLEMENTATION": "rmw_zenoh_cpp"})
    assert get_middleware_warning({"RMW_IMPLEMENTATION": "rmw_fastrtps_cpp"}) is None
    assert get_middleware_warning({}) is None
