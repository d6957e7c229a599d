"""Training on a CUDA device."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from spidermesh_ros import DEFAULT_MODEL

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def test_graph_replay_of_cached_frames_matches_direct_steps_on_streamed_frames(
    cli, dataset, tmp_path
):
    def train_model(name, *changes):
        command = [
            "train",
            "spidermesh-street-distill",
            f"data={dataset}",
            f"out={tmp_path / name}",
        ]
        command += ["mix=null", f"distill.model={DEFAULT_MODEL}", "compile=false", "steps=12"]
        command += ["batch_size=8", "model.input_size=[96,128]", "augment.crop=[96,128]"]
        cli(*command, *changes)
        events = EventAccumulator(str(tmp_path / name / "tensorboard")).Reload()
        return [event.value for event in events.Scalars("loss/main")]

    replayed = train_model("replayed")
    direct = train_model("direct", "cuda_graph=false", "gpu_cache_gigabytes=0", "cache_gigabytes=0")
    assert len(set(replayed)) == 12
    np.testing.assert_allclose(replayed, direct, rtol=0.05)
