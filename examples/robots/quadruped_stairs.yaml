# The built-in quadruped climbs stairs that it sees with a height scan. Nothing is downloaded:
#   policyfuzz run examples/robots/quadruped_stairs.yaml
env:
  name: quadruped
  horizon: 6s
  robot:
    command:
      forward: {range: [0.4, 0.7]}
    observation:
      - {term: linear_velocity, scale: 2}
      - {term: angular_velocity, scale: 0.25}
      - gravity
      - {term: command, scale: 2}
      - joint_positions
      - {term: joint_velocities, scale: 0.05}
      - last_action
      - {term: phase, period: 0.4s}
      # 9 x 3 points at 0.1 m, from 0.3 m behind the trunk to 0.5 m ahead. `scale: 0` blanks them.
      - {term: height_scan, size: [0.8, 0.2], centre: [0.1, 0], offset: 0.24, clip: 0.3, scale: 10}
  disturbances:
    # The policy manages steps of about 0.06 m, so this range shows it getting stuck.
    stairs: {kind: steps, height: {range: [-0.08, 0.08]}, distance: {range: [0.6, 1]}}
    map: {kind: observation_noise, only: height_scan, deviation: {range: [0, 0.1]}}  # Up to 1 cm.
agent: quadruped-stairs-ppo
