# A street model from ImageNet encoders, on crops that are small enough for a CPU.
seed: 0
steps: 9000
batch_size: 12
validations: 3

# `data` is MSRS as published, whose val split validates the run. The `taught/` directories are
# outputs of `spidermesh teach`.
mix:
  msrs: {data: taught/msrs, share: 0.56}
  camvid: {data: camvid, share: 0.14}
  roadscene: {data: taught/roadscene, share: 0.14}
  unlabelled: {data: taught/unlabelled, share: 0.09}
  camel: {data: taught/camel, share: 0.06}

model:
  architecture: spidermesh-small
  pretrained: true
  classes: street
  input_size: [480, 640]
  thermal: {equalize: true, trained_range: [8, 250]}
  terms: >-
    Trained on frames of MSRS (Tang et al., 2022, from MFNet, Ha et al., 2017), CamVid (Brostow et
    al.), RoadScene (Xu et al., 2020, from FLIR ADAS, whose terms apply), CAMEL (Gebhardt and Wolf,
    2018), M3SVD (Tang et al.) and TRI2I (Wadsworth et al.), from ImageNet encoders. For research
    and evaluation.

optimizer:
  name: muon
  rate: 0.004
  encoder_rate_factor: 0.3
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 0.9
  average: 0.997

loss:
  auxiliary: 0
  stride: 4
  class_balance: 0.2
  dice: 1.0
  demand: 0.3

augment:
  flip: 0.5
  scale: [0.6, 1.4]
  crop: [256, 320]
  rare_class_focus: 0.6
  close_up: 0.06
  paste: 0.3
  paste_people: 0.2
  color_jitter: 0.3
  other_rgb: 0.6
  other_thermal: 0.6
  black_hot: 0.2
  grey_as_thermal: 0.25
  hidden_people: 0.2
  misregistration: 6
  narrow_thermal: 0.04
  m_cutout: 0.25
  cutout_side: 0.35
  glare: 0.4
  dusk: 0.06
  camera_dropout: 0.22
  generated: 0.02
