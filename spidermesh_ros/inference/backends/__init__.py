"""The OpenVINO, torch and CUDA back ends. `factory` selects one."""
