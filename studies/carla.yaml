# `make reproduce STUDIES=carla` needs a CARLA server and PCLA; see docs/study/carla.md.
env: carla
agent: pcla:carl_roach_0
validator: pcla:carl_carlv11
strategies: [random, mdpfuzz, mdpfuzz-gmm, curefuzz, gmodel, seqdivfuzz, qdfuzz, portfolio]
repeats: 6
seed: 200  # Lower seeds were used to tune portfolio.
tests: 2_000
