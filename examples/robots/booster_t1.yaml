# Booster's T1 with the policy of BoosterRobotics/booster_gym. Clone that beside this file, or name
# its files with --scene and --agent:
#   policyfuzz run examples/robots/booster_t1.yaml --trust-code
env:
  name: robot
  horizon: 6s
  robot:
    scene: booster_gym/resources/T1/T1_locomotion.xml
    timestep: 0.002
    decimation: 10
    default_pose: [-0.2, 0, 0, 0.4, -0.25, 0, -0.2, 0, 0, 0.4, -0.25, 0]
    kp: [200, 200, 200, 200, 50, 50, 200, 200, 200, 200, 50, 50]
    kd: [5, 5, 5, 5, 1, 1, 5, 5, 5, 5, 1, 1]
    action_scale: 1
    action_clip: 1
    start: {height: 0.72}
    command:
      forward: {range: [-0.5, 1]}
      sideways: {range: [-0.3, 0.3]}
      turn: {range: [-0.5, 0.5]}
    observation:
      - gravity
      - angular_velocity
      - command
      - {term: phase, period: 0.666667s, order: [cos, sin], zero_below: 0}
      - joint_positions
      - {term: joint_velocities, scale: 0.1}
      - last_action
  disturbances:
    shove: {kind: kick, velocity_x: {range: [-0.5, 0.5]}, velocity_y: {range: [-0.5, 0.5]}, at: {range: [1s, 4s]}}
    floor: {kind: friction, value: {range: [0.3, 1.2]}}
    load: {kind: mass, scale: {range: [0.8, 1.3]}}
    lag: {kind: action_delay, by: {range: [0ms, 40ms]}}
agent: booster_gym/deploy/models/T1.pt
