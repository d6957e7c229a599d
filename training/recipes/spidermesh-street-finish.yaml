# Continues a street model on larger crops, and trains its thermal head.
seed: 1
steps: 3700
batch_size: 8
validations: 4

# `data` is MSRS as published, whose val split validates the run. The `taught/` directories are
# outputs of `spidermesh teach`.
mix:
  msrs: {data: taught/msrs, share: 0.64}
  camvid: {data: camvid, share: 0.11}
  roadscene: {data: taught/roadscene, share: 0.11}
  unlabelled: {data: taught/unlabelled, share: 0.08}
  camel: {data: taught/camel, share: 0.05}

model:
  start_from: spidermesh-street  # or the model file from the recipe of that name
  classes: street
  float16: true

optimizer:
  name: muon
  rate: 0.002
  encoder_rate_factor: 0.25
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 0.9
  average: 0.998

loss:
  auxiliary: 0.3
  stride: 4
  class_balance: 0
  dice: 1.0
  demand: 0.3

augment:
  flip: 0.5
  scale: [0.7, 1.4]
  crop: [320, 448]
  rare_class_focus: 0.5
  close_up: 0.08
  paste: 0.3
  paste_people: 0.2
  color_jitter: 0.3
  other_rgb: 0.6
  other_thermal: 0.6
  black_hot: 0.4
  grey_as_thermal: 0.25
  hidden_people: 0.3
  misregistration: 6
  narrow_thermal: 0.04
  m_cutout: 0.25
  cutout_side: 0.35
  glare: 0.4
  dusk: 0.06
  camera_dropout: 0.22
  generated: 0.015
