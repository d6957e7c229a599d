import os
from pathlib import Path

from setuptools import find_packages, setup

NAME = "spidermesh_ros"
# The directory training/ is installed under this name, since users need `training` for their own.
TRAINING = "spidermesh_training"
# colcon's --symlink-install needs the link of that name, but a zip archive does not keep links.
TRAINING_DIRECTORY = TRAINING if Path(TRAINING).is_dir() else "training"
OPENVINO = "openvino>=2026.4"
# What the node does not need to run an export. An extra can only add requirements, so an
# environment variable removes these.
DEFAULT_REQUIREMENTS = [
    "huggingface_hub>=0.23",
    "jinja2>=3",
    OPENVINO,
    "timm>=1.0.15",
    # NVIDIA numbers its builds like 2.5.0a0+nv24.08. Before 2.6, pickles are unsafe to load.
    "torch>=2.5.0a0",
]
PROFILES = {"default": DEFAULT_REQUIREMENTS, "robot": []}
PROFILE = os.environ.get("SPIDERMESH_INSTALL") or "default"
if PROFILE not in PROFILES:
    raise SystemExit(f"SPIDERMESH_INSTALL must be 'default' or 'robot', not '{PROFILE}'")


def list_files(directory: str) -> list[str]:
    return sorted(str(path) for path in Path(directory).glob("*.*") if path.is_file())


setup(
    name=NAME,
    version="0.1.0",
    description="RGB-thermal semantic segmentation for ROS 2",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[
        *find_packages(include=[f"{NAME}*"]),
        TRAINING,
        *(f"{TRAINING}.{name}" for name in find_packages(TRAINING_DIRECTORY)),
    ],
    package_dir={} if TRAINING_DIRECTORY == TRAINING else {TRAINING: TRAINING_DIRECTORY},
    package_data={
        NAME: ["py.typed", "weights/*"],
        f"{NAME}.ros": ["*.xml"],
        TRAINING: ["recipes/*.yaml"],
        f"{TRAINING}.evaluation": ["*.j2"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", list_files("launch")),
        (f"share/{NAME}/config", list_files("config")),
    ],
    install_requires=[
        *PROFILES[PROFILE],
        "imagecodecs>=2025.3.30",
        "isal>=1.5",
        "lap>=0.5.12",
        "numpy>=1.23",
        # JetPack 6's torch is built for NumPy 1, and the newest OpenCV would bring NumPy 2.
        "numpy<2; 'tegra' in platform_release and python_version < '3.11'",
        "opencv-python-headless>=4.8",
        # colcon needs this where another library brings a newer setuptools than Ubuntu 22.04's.
        "packaging>=24.2",
        "pillow>=10",
        "protobuf>=4.25",
        "pydantic>=2.7",
        "pyyaml>=5.4",
        "rich>=13",
        "safetensors>=0.4.3",
        "typer>=0.15",
    ],
    extras_require={
        # A build of ROS 2 for machines that have none. Never install it beside a sourced ROS.
        "ros": [
            "ros-rclpy[fastrtps]",
            "ros-sensor-msgs",
            "ros-diagnostic-msgs",
            "ros-visualization-msgs",
        ],
        "train": ["accelerate>=1.0", "pycocotools>=2.0.8", "tensorboard>=2.14"],
        # SAM 2 came with this release.
        "teach": ["transformers>=4.56"],
        "bags": ["rosbags>=0.11", "mcap>=1.2", "zstandard", "pycocotools>=2.0.8"],
        "openvino": [OPENVINO],
        "onnxruntime": ["onnxruntime>=1.20"],
        "export": ["onnx", "onnxscript"],
        "dev": [
            "hypothesis",
            "import-linter",
            "mlflow-skinny",
            "mypy",
            "pre-commit",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-learn",
            "setuptools",
            "types-PyYAML",
            "wandb",
        ],
    },
    entry_points={
        "console_scripts": [
            f"spidermesh = {NAME}.cli.main:main",
            f"segmentation_node = {NAME}.cli.main:segmentation_node",
        ]
    },
)
