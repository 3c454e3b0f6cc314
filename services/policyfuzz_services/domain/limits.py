"""Stated limits. docs/reference.md lists them."""

MIB = 1 << 20

MODEL_BYTES = 512 * MIB  # as a file, and again when unpacked
BUNDLE_BYTES = 2 * MODEL_BYTES  # the graph, and the weights for repair
CAMPAIGN_FILE_BYTES = MIB
HORIZON = 100_000
COORDINATES = 1_000
BATCH_SIZE = 65_536
BATCH_BYTES = 32 * MIB  # a batch's inputs, one step's observations, or one episode's trajectory
LAG = 64
WORKERS = 1_024
SPARE_WORKERS = 64  # beside the rollouts: one for each session of reset and step, or description
FILMS = 16  # at once, each in a process of its own
UPLOAD_BYTES, UPLOAD_FILES = 16_384 * MIB, 100_000  # the input of a job
STATE_SIZE = 512  # a longer observation is recorded in pooled form
MESSAGE_BYTES = 64 * MIB
CHUNK_BYTES = MIB
ROLLOUT_BYTES = 256 * MIB  # the trajectories that one rollout holds while it runs
SCENE_BYTES = 512 * MIB
ROBOT_OBSERVATION = 65_536
MOTION_FRAMES = 100_000  # in a motion's file, and again at the policy's rate
LOG_ROWS, LOG_BYTES = 100_000, 256 * MIB  # a deployment's log, for `check --against`
DISTURBANCES = 64
EVENTS = 10  # of one disturbance, under `times`
DELAY_STEPS = 1_000
DELAY_BYTES = 4 * MIB  # what one delay holds for one episode
REQUIREMENTS = 64
CONJUNCTS = 256  # the parts of one requirement that have a window or a condition
COMPARED_AGENTS = 256
PAGE_TESTS = 1_000
SIGNALS = 256  # those that are named under `signals`, and those that all formulas read
FORMULA_CHARACTERS = 2_000
FORMULA_DEPTH = 64  # counted through the signals that it names
