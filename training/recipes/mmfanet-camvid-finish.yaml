# The bundled MMFANet, stage 2: full frames, and pseudo-labelled frames of another city.
seed: 1
steps: 16000
batch_size: 4
validations: 16

model:
  start_from: mmfanet-camvid  # to reproduce its training, use the model file of stage 1
  float16: true
  terms: >-
    Also trained on frames of MFNet (Ha et al., IROS 2017) and MSRS (Tang et al., 2022), which
    state no licence.

optimizer:
  name: adamw
  rate: 0.0012
  weight_decay: 0.1
  warmup_steps: 50
  decay: polynomial
  power: 0.9
  average: 0.999

loss:
  stride: 2
  class_balance: 0.2
  dice: 1.0

augment:
  flip: 0.5
  scale: [0.8, 1.7]
  rare_class_focus: 0.3
  paste: 0.4
  color_jitter: 0.45

distill:
  data: null  # the output directory of `spidermesh teach`
  share: 0.2
