# Fine-tunes a model on your frames. The classes come from your dataset.yaml and may be new.
steps: 600
batch_size: 4
validations: 6
holdout: 0.15  # used only where the data has no val split

model:
  start_from: spidermesh-street

optimizer:
  name: adamw
  rate: 0.001
  encoder_rate_factor: 0.3
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 0.9
  average: 0.99

loss:
  auxiliary: 0.3
  stride: 2
  class_balance: 0.15
  dice: 1.0
  demand: 0.3

# Full frames, as in deployment. The corruptions keep the model robust to the loss of a camera.
augment:
  flip: 0.5
  scale: [0.9, 1.25]
  paste: 0.35
  color_jitter: 0.25
  thermal_jitter: 0.25
  misregistration: 5
  narrow_thermal: 0.05
  m_cutout: 0.4
  cutout_side: 0.3
  glare: 0.4
  camera_dropout: 0.2
