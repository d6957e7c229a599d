# Every parameter at its default; docs/node.md explains them. Copy this file, change what you
# need, and launch with params_file:=FILE. The key matches the node in any namespace.
/**/spidermesh:
  ros__parameters:
    model: spidermesh-street
    backend: auto
    device: auto
    precision: auto
    compile: false
    threads: 0
    input_height: 0
    input_width: 0

    registration: ""
    working_distance: 10.0
    body_mask: ""
    watch: act
    thermal_palette: auto
    thermal_scaling: model
    thermal_low: 0.0
    thermal_high: 0.0
    thermal_min_span: 0.0
    rgb_compressed: false
    thermal_compressed: false

    sync_policy: nearest
    slop: 0.05
    thermal_offset: 0.0
    timeout: 0.0
    freeze_timeout: 1.0
    max_result_age: 1.0
    max_rate: 0.0

    base_frame: base_link
    fixed_frame: odom
    camera_pose: ""  # Empty uses TF; else x, y, z, roll, pitch, yaw: [0.0, 0.0, 1.3, 0.0, 0.0, 0.0]
    rectification: auto
    ground_z: 0.0
    drivable_classes: [road, pavement]
    object_classes: [person, bike, car]
    scan_min_range: 0.0
    scan_max_range: 15.0
    free_threshold: 0.985
    max_slope: 0.2
    obstacle_min_height: 0.12
    obstacle_max_height: 2.0
    min_area: 40
    min_score: 0.7
    steady: true
    organised_points: false

    autostart: true
