# The LEAP hand turns a cube toward a goal, with the policy of google-deepmind/mujoco_playground.
# Name that project's scene and policy:
#   policyfuzz run examples/robots/leap_hand.yaml --scene scene_mjx_cube.xml --agent leap_reorient_policy.onnx
env:
  name: robot
  horizon: 20s
  robot:
    task: manipulation  # dropping the cube ends an episode
    timestep: 0.002
    decimation: 25
    actions: {term: incremental, scale: 0.5}
    start:
      keyframe: home
      bodies:
        goal: {roll: {range: [-3.14, 3.14]}, pitch: {range: [-1.57, 1.57]}, yaw: {range: [-3.14, 3.14]}}
    quantities:
      goal_angle: angle(body.cube.quaternion, body.goal.quaternion)
    success: goal_angle < 0.4
    observation:
      - joint_angles
      - {name: target_error, expression: joint_angles - joint_targets}
      - {name: cube_offset, expression: sensor.palm_position - sensor.cube_position}
      - {name: goal_rotation, expression: "(body.cube.rotation @ body.goal.rotation.T)[1:]"}
      - last_action
  disturbances:
    grip: {kind: friction, scale: {range: [0.8, 1.2]}}
    load: {kind: mass, scale: {range: [0.8, 1.2]}}
    lag: {kind: action_delay, by: {range: [0ms, 20ms]}}
