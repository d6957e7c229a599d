# A local costmap from the node's labels, with kiwicampus/semantic_segmentation_layer.
# It needs a depth camera, and adds graded costs by class to nav2_obstacle_layer.yaml.
# The layer does not stop the robot when its input stops, so merge this file after that one
# (see docs/nav2.md). The class names are those of spidermesh-street.
local_costmap:
  local_costmap:
    ros__parameters:
      plugins: [voxel_layer, camera_layer, semantic_layer, inflation_layer]
      semantic_layer:
        plugin: semantic_segmentation_layer::SemanticSegmentationLayer
        enabled: true
        observation_sources: spidermesh
        spidermesh:
          segmentation_topic: /spidermesh/labels
          confidence_topic: /spidermesh/confidence
          labels_topic: /spidermesh/label_info
          # The layer requires an organised cloud: set the node's organised_points to true.
          # This cloud has the labels' stamp whichever camera is live. On Humble the layer requires
          # equal stamps, so with the depth camera's own cloud it stops when RGB is lost.
          pointcloud_topic: /spidermesh/points
          min_obstacle_distance: 0.5
          max_obstacle_distance: 8.0
          tile_map_decay_time: 2.0
          # A cell keeps its cost until a listed class is observed, so the ground must be listed.
          class_types: [free, obstacle, rough]
          free:
            # With a model that has no road or pavement, move unlabeled here, or no cell clears.
            classes: [road, pavement]
            base_cost: 0
            max_cost: 0
            mark_confidence: 0
            samples_to_max_cost: 0
            dominant_priority: false
          obstacle:
            classes: [car, person, bike, car_stop, guardrail, color_cone, building, sky]
            base_cost: 200
            max_cost: 254
            mark_confidence: 150
            samples_to_max_cost: 2
            dominant_priority: true
          rough:
            # camera_layer marks the edge of these classes as lethal, unless the node's
            # drivable_classes lists them.
            classes: [curve, bump, vegetation, unlabeled]
            base_cost: 80
            max_cost: 160
            mark_confidence: 150
            samples_to_max_cost: 3
            dominant_priority: false
