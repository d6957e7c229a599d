# The training of the bundled `spidermesh-street`, for a GPU. Run it in the output directory of
# scripts/street/prepare_data.py, with MSRS as `data`.
seed: 2
steps: 17145
batch_size: 32
validations: 1  # keeps the final weights
compile: true

mix:
  cityscapes: {data: cityscapes, share: 0.137}
  roadscene: {data: roadscene, share: 0.08}
  camvid: {data: camvid, share: 0.068}
  unlabelled: {data: unlabelled, share: 0.057}
  idd: {data: idd, share: 0.046}
  camel: {data: camel, share: 0.029}
  forest: {data: forest, share: 0.014}

model:
  start_from: spidermesh-street
  classes: street
  float16: true

distill:
  model: spidermesh-street-large
  weight: 0.5
  narrow_labels: 0.3

optimizer:
  name: adamw
  rate: 0.002
  encoder_rate_factor: 0.75
  beta2: 0.99
  weight_decay: 0.05
  max_gradient_norm: 2
  warmup_steps: 100
  decay: polynomial
  power: 1
  average: 0.999

loss:
  auxiliary: 0.2
  stride: 2
  class_weights: {person: 1.5, bike: 1.5, curve: 1.5, car_stop: 1.5, guardrail: 1.5, color_cone: 1.5, bump: 1.5}
  epsilon: 1.0e-7
  small_people: 4
  dice: 1.0
  dice_smoothing: 0.0002
  demand: 0.3

augment:
  flip: 0.5
  scale: [0.67, 1.6]
  rotation: 0.25
  crop: [416, 544]
  rare_class_focus: 0.35
  close_up: 0.07
  paste: 0.15
  paste_people: 0.1
  outliers: 0.15
  blank_views: 0.02
  color_jitter: 0.3
  other_rgb: 0.5
  other_thermal: 0.55
  black_hot: 0.25
  grey_as_thermal: 0.2
  hidden_people: 0.15
  misregistration: 6
  narrow_thermal: 0.04
  m_cutout: 0.23
  cutout_side: 0.4
  glare: 0.4
  dusk: 0.08
  camera_dropout: 0.2
  generated: 0.013
