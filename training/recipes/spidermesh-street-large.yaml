# The training of the bundled `spidermesh-street-large`: a context branch on a frozen street model.
# Run it in the output directory of scripts/street/prepare_data.py, with MSRS as `data`.
seed: 0
steps: 2900
batch_size: 8
validations: 1  # keeps the final weights

mix:
  cityscapes: {data: cityscapes, share: 0.178}
  roadscene: {data: roadscene, share: 0.089}
  camvid: {data: camvid, share: 0.056}
  unlabelled: {data: unlabelled, share: 0.056}
  idd: {data: idd, share: 0.045}
  camel: {data: camel, share: 0.028}
  forest: {data: forest, share: 0.013}

model:
  start_from: spidermesh-street
  classes: street
  add_context: true
  # Selected on MSRS's and RoadScene's val. The branch is weaker on classes that only MSRS labels.
  context_weights:
    {unlabeled: 0.6, car: 0.5, person: 0.7, bike: 0.6, curve: 0.3, car_stop: 0.4, guardrail: 0.4,
     color_cone: 0.4, bump: 0.4, road: 0.6, pavement: 0.6, building: 0.6, vegetation: 0.6, sky: 0.6}
  float16: true

distill:
  model: spidermesh-street  # the same as model.start_from
  weight: 0.3
  narrow_labels: 0.3

optimizer:
  name: muon
  rate: 0.004
  weight_decay: 0.05
  warmup_steps: 30
  decay: polynomial
  power: 1

loss:
  auxiliary: 1.0  # of the mean of both branches
  stride: 4
  class_weights: {person: 1.5, bike: 1.5, curve: 1.5, car_stop: 1.5, guardrail: 1.5, color_cone: 1.5, bump: 1.5}
  epsilon: 1.0e-7
  small_people: 5
  dice: 1.0
  dice_smoothing: 0.001

augment:
  flip: 0.5
  scale: [0.67, 1.6]
  rotation: 0.25
  crop: [320, 448]
  rare_class_focus: 0.35
  close_up: 0.07
  paste: 0.15
  paste_people: 0.1
  outliers: 0.15
  blank_views: 0.05
  color_jitter: 0.3
  other_rgb: 0.5
  other_thermal: 0.55
  black_hot: 0.25
  grey_as_thermal: 0.2
  hidden_people: 0.15
  misregistration: 6
  narrow_thermal: 0.04
  m_cutout: 0.23
  cutout_side: 0.4
  glare: 0.4
  dusk: 0.08
  camera_dropout: 0.2
  generated: 0.013
