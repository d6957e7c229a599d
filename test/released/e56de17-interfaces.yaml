# The command lines in the manual of commit e56de17, and the names in its interfaces.
command_lines:
- bag info drive
- calibrate drive
- bag segment drive --registration registration.yaml --out before.mp4
- bag extract drive --registration registration.yaml --select 40 --prelabel --out my_data
- bag import-labels export.zip --into my_data
- train finetune data=my_data out=runs/mine
- eval my_data --out runs/default
- eval my_data --model runs/mine/model.safetensors --out runs/mine/eval
- bag segment drive --registration registration.yaml --outputs overlay,markers,lidar_points --out obstacles.mcap
- bag segment drive --outputs scan --model mmfanet-camvid --camera-pose 0,0,1.3,0,0,0 --out scan.mcap
- train mmfanet-camvid data=camvid out=crops mixed_precision=bf16
- teach camvid mfnet_subset/train/rgb msrs_unlabelled/rgb --bfloat16 --out taught
- train mmfanet-camvid-finish data=camvid distill.data=taught out=whole model.start_from=crops/model.safetensors
  mixed_precision=bf16
- teach camvid streets --backbone base --out more
- train mmfanet-camvid-distill data=camvid distill.data=more out=distilled model.start_from=whole/model.safetensors
- train mmfanet-camvid-distill data=camvid distill.data=more out=settled model.start_from=distilled/model.safetensors
  model.fixed_statistics=true seed=3 steps=300 validations=1 optimizer.rate=0.0002 optimizer.warmup_steps=10
  optimizer.average=0.99 distill.features=0 distill.share=0.1 augment.other_rgb=0
- teach camvid --bfloat16 --out teacher
- teach msrs --classes street --bfloat16 --teacher teacher/teacher.safetensors --out taught/msrs
- teach roadscene --classes street --bfloat16 --teacher teacher/teacher.safetensors --out taught/roadscene
- teach unlabelled --classes street --bfloat16 --teacher teacher/teacher.safetensors --detect --out
  taught/unlabelled
- teach camel --classes street --bfloat16 --detect --out taught/camel
- train spidermesh-street data=msrs out=crops mixed_precision=bf16
- train spidermesh-street-finish data=msrs out=large model.start_from=crops/model.safetensors
- train spidermesh-street-finish data=msrs out=last model.start_from=large/model.safetensors model.fixed_statistics=true
  steps=600 seed=2 optimizer.rate=0.0005 optimizer.average=0.99
- train spidermesh-street-finish data=msrs out=long model.start_from=last/model.safetensors model.fixed_statistics=true
  optimizer.rate=0.0007 augment.black_hot=0.5 augment.camera_dropout=0.3 steps=4300 seed=3
- train spidermesh-street-finish data=msrs out=people model.start_from=long/model.safetensors model.fixed_statistics=true
  optimizer.rate=0.0007 augment.black_hot=0.5 augment.camera_dropout=0.3 steps=5200 seed=4 loss.small_people=5
- doctor
- demo
- import checkpoint.pth --classes mfnet --out spidermesh.safetensors
- node --ros-args -r rgb/image:=/camera/image_raw -p model:=my.safetensors
- adapt drive --registration registration.yaml --out mine
- teach frames --out taught
- teach boxed_data --out taught
- teach my_data frames --out taught
- teach frames --teacher taught/teacher.safetensors --detect --out more
- train add-classes data=deer out=runs/deer
- teach my_data my_data/unlabelled --detect --out runs/taught
- train finetune data=my_data out=runs/distilled distill.data=runs/taught
- train spidermesh-lite-mfnet data=taught model_labelled=true holdout=0.1 augment.generated=0 'model.terms=Trained
  on our own frames.' out=own
- train spidermesh-lite-ablation data=msrs out=sum augment.m_cutout=0 model.options.fusion=sum
- train spidermesh-lite-ablation data=msrs out=dtm augment.m_cutout=0
- train spidermesh-lite-ablation data=msrs out=seed1 augment.m_cutout=0 seed=1
- train spidermesh-lite-ablation data=msrs out=cut
- eval msrs --model cut/model.safetensors --out cut/eval
- train spidermesh-lite-ablation data=msrs out=few semi.hide_labels=0.9 semi.weight=0 steps=1500
- 'train spidermesh-lite-ablation data=msrs out=alone ''model={start_from: few/model.safetensors}''
  semi.hide_labels=0.9 steps=900 optimizer.rate=0.002 semi.weight=0'
- 'train spidermesh-lite-ablation data=msrs out=average ''model={start_from: few/model.safetensors}''
  semi.hide_labels=0.9 steps=900 optimizer.rate=0.002'
- 'train spidermesh-lite-ablation data=msrs out=paper ''model={start_from: few/model.safetensors}''
  semi.hide_labels=0.9 steps=900 optimizer.rate=0.002 semi.teacher=other_head semi.ignore_background=true'
- bench --rounds 6 --backends eager,torch,float32,bfloat16,int8 --against spidermesh-152 --data msrs
- bench spidermesh-50 --rounds 4 --backends eager,float32,bfloat16
- bench mmfanet-camvid --rounds 4 --backends eager,float32,bfloat16,int8 --data camvid
- export spidermesh-street --out street.onnx
- export mmfanet-camvid --int8 /data/camvid --out camvid-int8.onnx
- train finetune data=my_data out=runs/more model.start_from=runs/mine/model.safetensors model.fixed_statistics=true
  optimizer.rate=0.0002
- train finetune data=my_data out=runs/mixed model.keep_classes=true mix.city.data=camvid mix.city.share=0.3
  mix.boxes.data=taught mix.boxes.share=0.2
- train finetune data=my_data out=runs/semi semi.unlabelled=my_data/unlabelled model.start_from=runs/mine/model.safetensors
- train spidermesh-mfnet data=mfnet out=runs/152 batch_size=8
- calibrate drive --rgb-lens rgb.yaml --thermal-lens thermal.yaml
- calibrate --camchain camchain.yaml --thermal cam1 --working-distance 5
- eval camvid --model mmfanet-camvid --split test --out scores
options:
  demo: --backend --data --model --out --rate --seconds --split
  node: ''
  doctor: --seconds
  play: --data --listeners --rate --split
  predict: --backend --body-mask --device --input-size --jpeg --model --out --outputs --params-file
    --precision --registration --thermal-high --thermal-low --thermal-min-span --thermal-palette --thermal-scaling
    --threads --working-distance
  train: --map
  teach: --backbone --bfloat16 --classes --detect --device --map --model --no-bfloat16 --no-detect --out
    --steps --teacher
  adapt: --bfloat16 --body-mask --classes --device --frames --map --model --no-bfloat16 --out --params-file
    --registration --rgb --set --slop --teacher --thermal --thermal-high --thermal-low --thermal-min-span
    --thermal-offset --thermal-palette --thermal-scaling --timeout --watch --working-distance
  eval: --backend --cityscapes-ids --device --input-size --map --model --model-labelled --no-signal-loss
    --out --params-file --precision --signal-loss --split --thermal-high --thermal-low --thermal-min-span
    --thermal-scaling --threads
  import: --classes --input-size --out
  export: --input-size --int8 --max-loss --out
  calibrate: --camchain --out --params-file --points --replace --rgb --rgb-lens --slop --thermal --thermal-lens
    --thermal-offset --timeout --working-distance
  bench: --against --backends --camera-size --data --device --input-size --out --rounds --threads
  models: ''
  bag info: ''
  bag extract: --all --backend --body-mask --classes --device --input-size --map --model --out --params-file
    --precision --prelabel --registration --rgb --select --slop --teacher --thermal --thermal-high --thermal-low
    --thermal-min-span --thermal-offset --thermal-palette --thermal-scaling --threads --timeout --watch
    --working-distance
  bag import-labels: --accept-untouched --into --replace
  bag segment: --backend --base-frame --body-mask --camera-info --camera-pose --depth --device --drivable-classes
    --ground-z --input-size --lidar --min-area --model --no-organised-points --no-steady --object-classes
    --organised-points --out --outputs --params-file --precision --registration --rgb --scan-max-range
    --scan-min-range --slop --steady --thermal --thermal-high --thermal-low --thermal-min-span --thermal-offset
    --thermal-palette --thermal-scaling --threads --timeout --watch --working-distance
node_parameters: model backend device precision threads input_height input_width registration working_distance
  body_mask watch thermal_palette thermal_scaling thermal_low thermal_high thermal_min_span slop thermal_offset
  timeout max_rate sync_policy rgb_compressed thermal_compressed autostart base_frame camera_pose ground_z
  drivable_classes object_classes scan_min_range scan_max_range min_area steady organised_points
load_arguments: model backend device input_size registration thermal head throughput thermal_palette
  body_mask working_distance precision threads
