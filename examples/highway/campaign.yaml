# In which traffic does a driver collide? Needs the highway extra.
#   policyfuzz run examples/highway/campaign.yaml
env:
  name: driving:make_highway
  horizon: 8
  inputs:
    density: {range: [0.8, 2.5], argument: density}
    lanes: {range: [2, 4], integer: true, argument: lanes}
  crash: {info: crashed}
agent: driving:tailgater
validator: driving:dawdler
env_seed: vary
tests: 100
