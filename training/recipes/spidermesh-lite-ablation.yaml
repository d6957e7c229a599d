# Ablation baseline: the lite network on one dataset, with no augmentation that would confound the
# effects of fusion, M-CutOut or unlabelled frames. docs/papers.md has the commands.
seed: 0
steps: 1800
batch_size: 6
validations: 1

model:
  architecture: spidermesh-lite
  pretrained: true
  input_size: [480, 640]
  thermal: {equalize: true, trained_range: [8, 250]}
  float16: true

optimizer:
  name: muon
  rate: 0.004
  encoder_rate_factor: 0.3
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 0.9
  average: 0.995

loss:
  auxiliary: 0.3
  stride: 4
  class_balance: 0.15
  dice: 1.0

augment:
  flip: 0.5
  scale: [0.75, 1.35]
  crop: [256, 320]
  rare_class_focus: 0.6
  color_jitter: 0.3
  thermal_jitter: 0.25
  m_cutout: 0.5
  cutout_side: 0.3
