# From which speed, and on which road, does a driver brake too late?
#   policyfuzz run examples/custom_environment/campaign.yaml
env:
  name: braking:Braking
  horizon: 150
  inputs:
    speed: {range: [5, 25], option: speed}
    gap: {range: [60, 120], option: gap}
    road: {choices: [dry, wet, snow], argument: road}
  crash: {info: collided, terminated: false}  # it also terminates when the car has stopped
agent: braking:fair_weather_driver
validator: braking:emergency_stop
tests: 2000
