# The node's scans in Nav2's obstacle layer and collision monitor, for any camera mount.
# Merge this file over Nav2's nav2_params.yaml; docs/nav2.md gives the command and each reason.
# Each list is Nav2's stock list plus one entry. If you have changed a list, add your entries here.
local_costmap:
  local_costmap:
    ros__parameters:
      # The stock 3 m end inside the camera's blind zone.
      width: 16
      height: 16
      plugins: [voxel_layer, camera_layer, inflation_layer]
      # A separate layer, so that a lidar's beams do not clear a kerb that they pass over.
      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        # Nav2 tests heights in the global frame, so any real limit drops the scan on a hill.
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        # inf_is_valid turns a free ray into a point at range_max, which must clear but never mark.
        observation_sources: camera_marks camera_clears
        camera_marks:
          topic: /spidermesh/scan
          data_type: LaserScan
          marking: true
          clearing: false
          inf_is_valid: false
          obstacle_max_range: 8.0
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          # A timeout in seconds. After it, the controller sends no more commands.
          expected_update_rate: 1.0
        camera_clears:
          topic: /spidermesh/scan
          data_type: LaserScan
          marking: false
          clearing: true
          inf_is_valid: true
          # The scan is -inf on each bearing that must not be cleared in the blind zone.
          raytrace_min_range: 0.0
          raytrace_max_range: 12.0
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0

# The same layer for the planner. ROS parameter files cannot have YAML aliases.
global_costmap:
  global_costmap:
    ros__parameters:
      plugins: [static_layer, obstacle_layer, camera_layer, inflation_layer]
      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: camera_marks camera_clears
        camera_marks:
          topic: /spidermesh/scan
          data_type: LaserScan
          marking: true
          clearing: false
          inf_is_valid: false
          obstacle_max_range: 8.0
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
        camera_clears:
          topic: /spidermesh/scan
          data_type: LaserScan
          marking: false
          clearing: true
          inf_is_valid: true
          raytrace_min_range: 0.0
          raytrace_max_range: 12.0
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0

velocity_smoother:
  ros__parameters:
    # The smoother repeats the last command for this long. On Humble, this is what stops the robot.
    velocity_timeout: 0.3

collision_monitor:
  ros__parameters:
    # Without a 2D lidar, remove scan: a source that has no data stops the robot.
    observation_sources: [scan, camera]
    camera:
      type: scan
      topic: /spidermesh/collision_scan
      source_timeout: 1.0
    # The rest equals the stock file of Jazzy and later. Humble's has no collision monitor.
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    polygons: [FootprintApproach]
    FootprintApproach:
      type: polygon
      action_type: approach
      footprint_topic: local_costmap/published_footprint
      time_before_collision: 1.2
      simulation_time_step: 0.1
      min_points: 6
    scan:
      type: scan
      topic: scan
