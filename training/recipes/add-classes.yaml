# Adds the dataset's classes to a frozen model, in a small side branch. Label only the new classes.
steps: 200
batch_size: 4
validations: 2
holdout: 0.15  # used only where the data has no val split

model:
  start_from: spidermesh-street
  keep_classes: true
  frozen: true

optimizer:
  name: adamw
  rate: 0.01
  weight_decay: 0.05
  warmup_steps: 10
  decay: polynomial
  power: 0.9
  average: 0.95

loss:
  auxiliary: 0.3
  stride: 4
  class_balance: 0.15
  dice: 1.0

augment:
  flip: 0.5
  scale: [0.8, 1.3]
  paste: 0.3
  color_jitter: 0.3
  thermal_jitter: 0.25
  dusk: 0.1
  camera_dropout: 0.15
