# The MMFANet paper's training on CamVid, from random weights.
epochs: 400
batch_size: 10
validations: 40

model:
  architecture: mmfanet
  input_size: [360, 480]
  terms: Trained on CamVid (Brostow et al.), for research and evaluation.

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
  crop: [360, 480]
