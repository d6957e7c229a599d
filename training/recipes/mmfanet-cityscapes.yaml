# The MMFANet paper's training on Cityscapes, from random weights.
epochs: 1000
batch_size: 10
validations: 50

model:
  architecture: mmfanet
  input_size: [1024, 2048]
  terms: Trained on Cityscapes, whose terms apply.

loss:
  hard_pixel_threshold: 0.7
  hard_pixel_minimum: 10000

optimizer:
  name: sgd
  rate: 0.025
  momentum: 0.9
  weight_decay: 0.0001
  decay: polynomial
  power: 0.9

augment:
  flip: 0.5
  scale: [0.75, 2.0]
  crop: [1024, 1024]
