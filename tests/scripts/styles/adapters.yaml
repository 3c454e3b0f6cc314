# The `env.robot` that the author of each script would write by hand, without its scene.
legged_gym:
  timestep: 0.002
  decimation: 10
  default_pose: [-0.1, 0, 0, 0.3, -0.2, 0, -0.1, 0, 0, 0.3, -0.2, 0]
  kp: [100, 100, 100, 150, 40, 40, 100, 100, 100, 150, 40, 40]
  kd: [2, 2, 2, 4, 2, 2, 2, 2, 2, 4, 2, 2]
  action_scale: 0.25
  start: {height: 0.793}
  command: {forward: {range: [-0.5, 1]}, sideways: {range: [-0.3, 0.3]}, turn: {range: [-0.5, 0.5]}}
  observation:
    - {term: angular_velocity, scale: 0.25}
    - gravity
    - {term: command, scale: [2, 2, 0.25]}
    - joint_positions
    - {term: joint_velocities, scale: 0.05}
    - last_action
    - {term: phase, period: 0.8s}

humanoid_gym:
  timestep: 0.002
  decimation: 10
  default_pose: [-0.2, 0, 0, 0.4, -0.25, 0, -0.2, 0, 0, 0.4, -0.25, 0]
  kp: [200, 200, 200, 200, 50, 50, 200, 200, 200, 200, 50, 50]
  kd: [5, 5, 5, 5, 1, 1, 5, 5, 5, 5, 1, 1]
  action_scale: 1
  action_clip: 1
  start: {height: 0.72}
  command: {forward: {range: [-0.5, 1]}, sideways: {range: [-0.3, 0.3]}, turn: {range: [-0.5, 0.5]}}
  clip: 18
  observation:
    - gravity
    - angular_velocity
    - command
    - {term: phase, period: 0.6666666667s, order: [cos, sin], zero_below: 0}
    - joint_positions
    - {term: joint_velocities, scale: 0.1}
    - last_action

playground:
  timestep: 0.004
  decimation: 5
  action_scale: 0.5
  start: {keyframe: home}
  command: {forward: {range: [-0.5, 1]}, sideways: {range: [-0.3, 0.3]}, turn: {range: [-0.5, 0.5]}}
  observation:
    - {term: sensor, name: local_linvel}
    - {term: sensor, name: gyro}
    - gravity
    - joint_positions
    - joint_velocities
    - last_action
    - command

gamepad_class:
  timestep: 0.001
  decimation: 20
  default_pose: {f._hipy_joint: -0.6, f._knee_joint: 1, h._hipy_joint: 0.6, h._knee_joint: -1}
  kp: 80
  kd: {.*: 2, .*_wheel_joint: 0.6}
  actions:
    - {term: position, joints: .._(hipx|hipy|knee)_joint, scale: {.*: 0.25, .*_hipx_joint: 0.125}}
    - {term: speed, joints: .._wheel_joint, scale: 5}
  start: {height: 0.58}
  command: {forward: {range: [-0.5, 1]}, sideways: {range: [-0.3, 0.3]}, turn: {range: [-0.5, 0.5]}}
  observation:
    - {term: angular_velocity, scale: 0.25}
    - gravity
    - command
    - {term: joint_positions, zeroed: .._wheel_joint}
    - {term: joint_velocities, scale: 0.05}
    - last_action

history:
  timestep: 0.002
  decimation: 10
  default_pose: [-0.2, 0, 0, 0.4, -0.25, 0, -0.2, 0, 0, 0.4, -0.25, 0]
  kp: [200, 200, 200, 200, 50, 50, 200, 200, 200, 200, 50, 50]
  kd: [5, 5, 5, 5, 1, 1, 5, 5, 5, 5, 1, 1]
  action_scale: 1
  action_clip: 1
  start: {height: 0.72}
  command: {forward: {range: [-0.5, 1]}, sideways: {range: [-0.3, 0.3]}, turn: {range: [-0.5, 0.5]}}
  history: 4
  history_start: zeros
  observation:
    - gravity
    - angular_velocity
    - command
    - {term: phase, period: 0.6666666667s, order: [cos, sin], zero_below: 0}
    - joint_positions
    - {term: joint_velocities, scale: 0.1}
    - last_action

# The policy's file records all the rest.
tracking:
  decimation: 4
  task: tracking

hand:
  task: manipulation
  timestep: 0.002
  decimation: 25
  actions: {term: incremental, scale: 0.5}
  start: {keyframe: home, bodies: {goal: {yaw: 1.2}}}
  observation:
    - joint_angles
    - {name: target_error, expression: joint_angles - joint_targets}
    - {name: cube_offset, expression: sensor.palm_position - sensor.cube_position}
    - {name: goal_rotation, expression: "(body.cube.rotation @ body.goal.rotation.T)[1:]"}
    - last_action
