"""Makes a trained model the bundled one, with its calibration for INT8.

`python scripts/bundle.py NAME MODEL_FILE DATA...`

The calibration frames are from each data set's `train`, and the scores from the first one's `val`.
A street model gets a person offset on its logits, from the second data set's `val`. The default
also gets class penalties, from the first one's `train`.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
from safetensors.torch import load_file

from devtools.logit_offsets import (
    choose_class_penalties,
    choose_person_offset,
    compute_logits_and_labels,
    score_person_offsets,
)
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.classes import MFNET, STREET, get_class_names
from spidermesh_ros.inference.int8_calibration import CALIBRATION_FRAME_COUNT, calibrate_activations
from spidermesh_ros.models.model_file import WEIGHTS_DIRECTORY, ModelFile
from spidermesh_ros.models.network_io import convert_to_float16, save_model
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.scoring import score_labeller

# Not cars, people and bikes, for which a false negative is worse than a false positive.
PENALIZED_CLASSES = "curve", "car_stop", "guardrail", "color_cone", "bump"
MINIMUM_PEOPLE_FOUND = 85  # percent


def choose_logit_offsets(file, mask_dataset, box_dataset):
    """Return the offset to add to the logit of each class that needs one, by class name."""
    model = Segmenter.load(file, precision="float32")
    offsets = {}
    if file.spec.architecture != "spidermesh-large":  # penalties lower that model's val score
        frames = map(mask_dataset.read_frame, sample_evenly(mask_dataset.get_samples("train"), 250))
        pairs = (compute_logits_and_labels(model, frame) for frame in frames)
        penalties = choose_class_penalties(pairs, len(MFNET)).tolist()
        names = get_class_names(MFNET)
        offsets = {name: -penalties[names.index(name)] for name in PENALIZED_CLASSES}
    person_scores = score_person_offsets(model, box_dataset)
    offsets["person"] = choose_person_offset(person_scores, MINIMUM_PEOPLE_FOUND)
    return {name: offset for name, offset in offsets.items() if offset}


def score_and_save_model(name, spec, weights, activations, data):
    save_model(path := WEIGHTS_DIRECTORY / f"{name}.safetensors", spec, weights)
    model, samples = Segmenter.load(path, precision="float32"), data.get_samples("val")
    scores = score_labeller(model, data.create_class_map(model.classes), data, samples)
    scores |= {"data": data.root.name, "split": "val", "frames": len(samples)}
    save_model(path, spec.replace_fields(scores=scores), weights, activations)
    print(f"{name}: {scores['miou']:.2f} mIoU")


if __name__ == "__main__":
    name, file = sys.argv[1], ModelFile.open(sys.argv[2])
    datasets = [open_dataset(Path(directory)) for directory in sys.argv[3:]]
    weights, spec = load_file(file.path), file.spec
    if name.startswith(DEFAULT_MODEL):
        if spec.classes != STREET:
            sys.exit(f"{file.path} does not have the classes of {name}")
        offsets = choose_logit_offsets(file, *datasets[:2])
        print("Logit offsets:", offsets)
        bias_change = torch.tensor([offsets.get(each, 0.0) for each in get_class_names(STREET)])
        weights["classifier.bias"] = weights["classifier.bias"] + bias_change
        spec = spec.replace_fields(training=spec.training | {"logit_offsets": offsets})
    frames = (
        data.read_frame(sample)[:2]
        for data in datasets
        for sample in sample_evenly(data.get_samples("train"), CALIBRATION_FRAME_COUNT)
    )
    activations = calibrate_activations(frames, file, file.spec)
    score_and_save_model(name, spec, convert_to_float16(weights), activations, datasets[0])
