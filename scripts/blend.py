"""Interpolates a fine-tuned model's weights with its initial weights, to average their errors.

`python scripts/blend.py FINETUNED INITIAL FRACTION OUT`; FRACTION (0 to 1) weights INITIAL.
"""

import sys
from pathlib import Path

from safetensors.torch import load_file

from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import save_model

if __name__ == "__main__":
    finetuned, initial = (ModelFile.open(name) for name in sys.argv[1:3])
    weights, initial_weights, fraction = (
        load_file(finetuned.weights_path),
        load_file(initial.weights_path),
        float(sys.argv[3]),
    )
    for key, tensor in weights.items():
        if tensor.is_floating_point():
            weights[key] = (
                tensor.float().lerp(initial_weights[key].float(), fraction).to(tensor.dtype)
            )
    # The fine-tuned model's scores do not apply to the result.
    save_model(Path(sys.argv[4]), finetuned.spec.replace_fields(scores={}), weights)
