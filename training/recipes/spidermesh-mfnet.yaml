# The SpiderMesh paper on MFNet. For its other depths, set model.architecture=spidermesh-50 or -101.
epochs: 200
batch_size: 6
validations: 40

model:
  architecture: spidermesh-152
  pretrained: true
  input_size: [480, 640]
  terms: Trained on MFNet (Ha et al., IROS 2017), for research and evaluation.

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
