# The bundled MMFANet, stage 1: small crops. Its model card in docs/cards has the command.
seed: 0
steps: 6000
batch_size: 8
validations: 4

model:
  architecture: mmfanet
  pretrained: true
  input_size: [360, 480]
  float16: true
  terms: Trained on CamVid (Brostow et al.), from an ImageNet encoder. For research and evaluation.

optimizer:
  name: adamw
  rate: 0.002
  weight_decay: 0.05
  warmup_steps: 50
  decay: polynomial
  power: 0.9
  average: 0.995

loss:
  stride: 2
  class_balance: 0.2
  dice: 1.0

augment:
  flip: 0.5
  scale: [0.75, 1.75]
  crop: [192, 256]
  rare_class_focus: 0.5
  paste: 0.3
  color_jitter: 0.4
