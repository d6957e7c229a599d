# The bundled MMFANet, stage 3: distillation of the larger teacher's pseudo-labels and features. See
# its model card.
seed: 2
steps: 2548
batch_size: 6
validations: 6

model:
  start_from: mmfanet-camvid  # to reproduce its training, use the model file of stage 2
  float16: true
  terms: >-
    Also trained on frames of MSRS (Tang et al., 2022), which states no licence, and of RoadScene
    (Xu et al., 2020), under the terms of the FLIR ADAS data set.

optimizer:
  name: muon
  rate: 0.0012
  weight_decay: 0.1
  warmup_steps: 50
  decay: polynomial
  power: 0.9
  average: 0.997
  costly_weights_every: 8

loss:
  stride: 2
  class_balance: 0.2
  dice: 1.0

augment:
  flip: 0.5
  scale: [0.8, 1.7]
  rare_class_focus: 0.3
  paste: 0.4
  color_jitter: 0.4
  other_rgb: 0.25

distill:
  data: null  # the output directory of `spidermesh teach`
  share: 0.25
  features: 1.5
  backbone: base
