# Unitree's G1 with the policy of unitreerobotics/unitree_rl_gym. Clone that beside this file, or
# name its files with --scene and --agent:
#   policyfuzz run examples/robots/unitree_g1.yaml --trust-code
env:
  name: robot
  horizon: 6s
  robot:
    scene: unitree_rl_gym/resources/robots/g1_description/scene.xml
    timestep: 0.002
    decimation: 10
    default_pose: [-0.1, 0, 0, 0.3, -0.2, 0, -0.1, 0, 0, 0.3, -0.2, 0]
    kp: [100, 100, 100, 150, 40, 40, 100, 100, 100, 150, 40, 40]
    kd: [2, 2, 2, 4, 2, 2, 2, 2, 2, 4, 2, 2]
    action_scale: 0.25
    start: {height: 0.793}
    command:
      forward: {range: [-0.5, 1]}
      sideways: {range: [-0.3, 0.3]}
      turn: {range: [-0.5, 0.5]}
    observation:
      - {term: angular_velocity, scale: 0.25}
      - gravity
      - {term: command, scale: [2, 2, 0.25]}
      - joint_positions
      - {term: joint_velocities, scale: 0.05}
      - last_action
      - {term: phase, period: 0.8s}
  disturbances:
    shove: {kind: kick, velocity_x: {range: [-0.7, 0.7]}, velocity_y: {range: [-0.7, 0.7]}, at: {range: [1s, 4s]}}
    floor: {kind: friction, value: {range: [0.3, 1.2]}}
    load: {kind: mass, add: {range: [-1, 5]}}
    lag: {kind: action_delay, by: {range: [0ms, 40ms]}}
agent: unitree_rl_gym/deploy/pre_train/g1/motion.pt
