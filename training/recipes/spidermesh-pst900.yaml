# The SpiderMesh paper on PST900. That set has no val split, so the last weights are kept.
epochs: 200
batch_size: 2
validations: 40

model:
  architecture: spidermesh-152
  pretrained: true
  input_size: [720, 1280]
  thermal: {inpaint_holes: true}
  terms: Trained on PST900, whose terms apply.

optimizer:
  name: sgd
  rate: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  decay: exponential
  gamma: 0.99

loss:
  auxiliary: 1.0

augment:
  flip: 0.5
  trim: 0.1
  m_cutout: 0.5
  cutout_side: 0.3
