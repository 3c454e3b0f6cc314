# Under which wind and gravity does a lander crash?
#   policyfuzz run examples/lunar_lander/campaign.yaml [--agent YOUR-LANDER.zip]
env:
  name: LunarLander-v3
  arguments: {enable_wind: true}
  horizon: 500
  inputs:
    wind: {range: [0, 20], argument: wind_power}
    turbulence: {range: [0, 2], argument: turbulence_power}
    gravity: {range: [-11.9, -6], argument: gravity}
agent: pilots:hasty
validator: pilots:careful
env_seed: vary
tests: 1000
