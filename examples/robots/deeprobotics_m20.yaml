# DEEP Robotics' M20, which has a wheel on each leg, with the policy of DeepRoboticsLab/sdk_deploy.
# Name that project's scene and policy:
#   policyfuzz run examples/robots/deeprobotics_m20.yaml --scene M20.xml --agent policy.onnx
env:
  name: robot
  horizon: 6s
  robot:
    timestep: 0.001
    decimation: 20
    default_pose: {f._hipy_joint: -0.6, f._knee_joint: 1, h._hipy_joint: 0.6, h._knee_joint: -1}
    kp: 80
    kd: {.*: 2, .*_wheel_joint: 0.6}
    actions:  # in the policy's order
      - term: position
        joints: .._(hipx|hipy|knee)_joint
        scale: {.*: 0.25, .*_hipx_joint: 0.125}
      - {term: speed, joints: .._wheel_joint, scale: 5}
    start: {height: 0.58}
    command:
      forward: {range: [-0.5, 1]}
      sideways: {range: [-0.3, 0.3]}
      turn: {range: [-0.5, 0.5]}
    observation:
      - {term: angular_velocity, scale: 0.25}
      - gravity
      - command
      - {term: joint_positions, zeroed: .._wheel_joint}
      - {term: joint_velocities, scale: 0.05}
      - last_action
  disturbances:
    shove: {kind: kick, velocity_x: {range: [-0.7, 0.7]}, velocity_y: {range: [-0.7, 0.7]}, at: {range: [1s, 4s]}}
    floor: {kind: friction, value: {range: [0.3, 1.2]}}
    load: {kind: mass, add: {range: [-1, 5]}}
    lag: {kind: action_delay, by: {range: [0ms, 20ms]}}
