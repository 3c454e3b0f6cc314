# Unitree's Go1 with the policy of google-deepmind/mujoco_playground. Clone that and
# google-deepmind/mujoco_menagerie beside this file, or name its files with --scene and --agent:
#   policyfuzz run examples/robots/playground_go1.yaml
env:
  name: robot
  horizon: 6s
  robot:
    scene: mujoco_playground/mujoco_playground/_src/locomotion/go1/xmls/scene_mjx_feetonly_flat_terrain.xml
    assets: mujoco_menagerie/unitree_go1/assets
    timestep: 0.004
    decimation: 5
    action_scale: 0.5
    start: {keyframe: home}
    command:  # The policy ignores slow commands, so these ranges show it break follows_command.
      forward: {range: [-0.5, 1]}
      sideways: {range: [-0.3, 0.3]}
      turn: {range: [-0.5, 0.5]}
    observation:
      - {term: sensor, name: local_linvel}
      - {term: sensor, name: gyro}
      - gravity
      - joint_positions
      - joint_velocities
      - last_action
      - command
  disturbances:
    shove: {kind: kick, velocity_x: {range: [-1.2, 1.2]}, velocity_y: {range: [-1.2, 1.2]}, at: {range: [1s, 4s]}}
    floor: {kind: friction, value: {range: [0.2, 1]}}
    load: {kind: mass, add: {range: [-1, 3]}}
    lag: {kind: action_delay, by: {range: [0ms, 24ms]}}
agent: mujoco_playground/mujoco_playground/experimental/sim2sim/onnx/go1_policy.onnx
