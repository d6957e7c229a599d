"""Creates one file of each stored format with a release, for test_released_files.py.

`python scripts/release_samples.py CHECKOUT test/released/NAME.tar.xz`

The release is used through its command line only. Its model has all but a few channels zeroed,
so that weights, export and optimiser state together pack into a few hundred kilobytes.
"""

import hashlib
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from devtools.bags import generate_records, write_bag
from devtools.samples import SAMPLE_TRAIN_COMMAND, SMALL, render_frame
from spidermesh_ros.media.images import write_image

CHANNELS = 6
POINTS = "thermal_x,thermal_y,rgb_x,rgb_y\n5,5,8,8\n75,5,120,8\n75,55,120,88\n5,55,8,88\n"


def write_sparse_model(source, path):
    with safe_open(source, "numpy") as file:
        metadata = file.metadata()
    weights, digest = load_file(source), hashlib.sha256()
    for key in sorted(weights):
        tensor = weights[key]
        if tensor.ndim:
            tensor[CHANNELS:] = 1 if key.endswith("running_var") else 0
        if tensor.ndim > 1:
            tensor[:, CHANNELS:] = 0
        digest.update(tensor.tobytes())
    save_file(weights, path, metadata | {"weights_sha256": digest.hexdigest()})


def create_samples(checkout):
    def start_command(line):
        command = [sys.executable, "-m", "spidermesh_ros", *line.split()]
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)})

    def run_command(line):
        assert start_command(line).wait() == 0

    write_bag(Path("drive"), generate_records(10, thermal_size=(60, 80)))
    Path("points.csv").write_text(POINTS)
    run_command("calibrate drive --points points.csv")
    run_command("bag extract drive --registration registration.yaml --all --prelabel --out data")
    for path in Path("data").glob("[tv]*/rgb/*"):
        write_image(
            path.parents[1] / "labels" / path.name, render_frame(int(path.stem[-2:]), SMALL).labels
        )

    weights = checkout / "spidermesh_ros/weights/spidermesh-street.safetensors"
    write_sparse_model(weights, "start.safetensors")
    run_command(f"{SAMPLE_TRAIN_COMMAND} out=finished")
    Path("finished/model.safetensors").rename("model.safetensors")
    with start_command(f"{SAMPLE_TRAIN_COMMAND} out=interrupted") as training:
        while not Path("interrupted/checkpoint.pt").exists():
            time.sleep(0.01)
        training.kill()
    run_command("export model.safetensors --out model.onnx")

    rgb, thermal, _ = render_frame(3, SMALL)
    write_image(Path("rgb.png"), rgb)
    write_image(Path("thermal.png"), np.ascontiguousarray(thermal[:60, :80]))
    predict = "predict rgb.png thermal.png --registration registration.yaml"
    run_command(f"{predict} --model model.safetensors --outputs labels,confidence --out predicted")


def anonymize_member(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "tfevents" in member.name or ".partial" in member.name else member


if __name__ == "__main__":
    checkout, archive = (Path(argument).resolve() for argument in sys.argv[1:3])
    with (
        tempfile.TemporaryDirectory() as work_directory,
        tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar_file,
    ):
        os.chdir(work_directory)
        create_samples(checkout)
        for path in sorted(Path().iterdir()):
            if path.name not in ("finished", "start.safetensors", "points.csv", "registration.png"):
                tar_file.add(path, filter=anonymize_member)
