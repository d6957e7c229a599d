# The recipe of `spidermesh adapt`, which trains on pseudo-labelled frames.
steps: 800
batch_size: 4
validations: 1  # keeps the final weights, so the evaluation frames do not select them
model_labelled: true

model:
  start_from: spidermesh-street
  keep_classes: true

optimizer:
  name: adamw
  rate: 0.001
  encoder_rate_factor: 0.5
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 0.9
  average: 0.99

loss:
  auxiliary: 0.3
  stride: 2
  class_balance: 0.2
  dice: 1.0
  demand: 0.3
  remember: 0.3  # the teachers do not label classes such as kerbs and cones

augment:
  flip: 0.5
  scale: [0.8, 1.5]
  crop: [320, 448]
  rare_class_focus: 0.5
  paste: 0.4
  color_jitter: 0.25
  thermal_jitter: 0.25
  misregistration: 4
  narrow_thermal: 0.05
  m_cutout: 0.4
  cutout_side: 0.3
  glare: 0.4
  dusk: 0.05
  camera_dropout: 0.2
