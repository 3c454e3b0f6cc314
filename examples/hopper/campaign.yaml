# What makes a Hopper lean, slow down or fall?
#   policyfuzz run examples/hopper/campaign.yaml
env:
  name: Hopper-v5
  disturbances:
    shove: {kind: push, body: torso, force_x: {range: [-100, 100]}, at: {range: [1s, 5s]}, lasts: 0.1s}
    floor: {kind: friction, scale: {range: [0.5, 1.3]}}
    load: {kind: mass, body: torso, add: {normal: [0, 0.4], range: [-1, 2]}}
    lag: {kind: action_delay, by: {choices: [0, 1, 2], weights: [90, 9, 1]}}
  signals:
    pitch: qpos[2]
  requirements:
    upright: always(abs(pitch) < 0.15)
    quick: mean(info.x_velocity) > 1.5
    recovers: always(shove.active implies eventually[0, 2s](abs(pitch) < 0.08))
agent: hopper.zip
