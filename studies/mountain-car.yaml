# `make reproduce` runs this as it stands, and again with a budget in time.
env: mountain-car
strategies: [random, mdpfuzz, mdpfuzz-gmm, curefuzz, gmodel, seqdivfuzz, qdfuzz, portfolio]
settings:
  portfolio: {arms: [mdpfuzz, mdpfuzz-gmm, curefuzz, gmodel, qdfuzz]}
repeats: 6
seed: 200  # Lower seeds were used to tune portfolio.
tests: 100_000
memory_gigabytes: 64  # Twelve hours are hundreds of millions of tests.
