# `make reproduce` runs this as it stands, and again with a budget in time.
env: bipedal-walker
env_seed: vary
strategies: [random, mdpfuzz, mdpfuzz-gmm, curefuzz, gmodel, seqdivfuzz, qdfuzz, portfolio]
settings:
  portfolio: {arms: [mdpfuzz, mdpfuzz-gmm, curefuzz, gmodel, qdfuzz]}
repeats: 11  # The fewest with which one difference among eight strategies can be significant.
seed: 200  # Lower seeds were used to tune portfolio.
tests: 3_000
