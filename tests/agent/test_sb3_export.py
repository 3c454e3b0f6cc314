"""Each algorithm and kind of space, saved by Stable-Baselines3 and read back without it."""

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from policyfuzz_services.agent.conversion.convert import convert, live_model_bundle
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.domain.errors import SetupError
from tests.support.policies import act, open_session, sample
from tests.support.toys import Noisy

VECTOR = spaces.Box(-2, 2, (5,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
CHOICE = spaces.Discrete(4)
MIXED = spaces.Dict({"speed": VECTOR, "camera": IMAGE, "gear": CHOICE})
COUNT = 24


def tiny(algorithm, observation=VECTOR, action=CHOICE, env=None, **settings):
    kind = getattr(stable_baselines3, algorithm, None) or getattr(sb3_contrib, algorithm)
    name = "MultiInput" if observation == MIXED else "Cnn" if observation == IMAGE else "Mlp"
    name += "LstmPolicy" if algorithm == "RecurrentPPO" else "Policy"
    if algorithm in ("DQN", "QRDQN", "SAC", "TD3", "DDPG", "TQC", "CrossQ"):
        settings["buffer_size"] = 1
    settings["policy_kwargs"] = {"net_arch": [8]} | settings.get("policy_kwargs", {})
    model = kind(name, env or Noisy(observation, action), seed=0, **settings)
    with torch.no_grad():
        # New policies act almost alike on every observation, which would hide mistakes.
        for weights in model.policy.parameters():
            weights.normal_(0, 1.5 / weights[0].numel() ** 0.5 if weights.ndim > 1 else 0.05)
    return model


def saved(model, folder, **settings):
    model.save(folder / "model.zip")
    return convert(PolicySource(source=str(folder / "model.zip"), **settings))


@pytest.mark.parametrize(
    ("algorithm", "observation", "action"),
    [
        *[(name, VECTOR, CHOICE) for name in ("A2C", "PPO", "DQN", "QRDQN", "TRPO", "ARS")],
        *[(n, VECTOR, TORQUES) for n in ("PPO", "SAC", "TD3", "DDPG", "TQC", "ARS", "CrossQ")],
        ("PPO", spaces.Discrete(6), spaces.MultiDiscrete([3, 2])),
        ("A2C", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)),
        ("DQN", spaces.MultiBinary(6), CHOICE),
        ("PPO", spaces.Box(-1, 1, (3, 4), np.float64), TORQUES),
        ("PPO", IMAGE, CHOICE),
        ("SAC", IMAGE, TORQUES),
        ("TD3", MIXED, TORQUES),
        ("PPO", MIXED, TORQUES),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_actions_match_predict(local, tmp_path, algorithm, observation, action):
    model = tiny(algorithm, observation, action)
    bundle, observations = saved(model, tmp_path), sample(observation, COUNT)
    actions = act(open_session(local, bundle, observation, action, COUNT), observations)
    assert bundle.description.algorithm.replace("-", "") == algorithm
    assert actions == pytest.approx(model.predict(observations, deterministic=True)[0], abs=1e-4)
    assert len(np.unique(actions, axis=0)) > 1


def test_interleaved_recurrent_episodes_equal_solo_ones(services, tmp_path):
    model = tiny(
        "RecurrentPPO", action=TORQUES, policy_kwargs={"lstm_hidden_size": 8, "n_lstm_layers": 2}
    )
    bundle, observations = saved(model, tmp_path), sample(VECTOR, 18).reshape(3, 6, -1) / 4
    together, steps = open_session(services, bundle, VECTOR, TORQUES, 3), np.zeros(3, dtype=int)
    actions = [[], [], []]
    for rows in map(np.array, ([0, 1, 2], [1], [0, 2], [0, 1], [2], [0, 1, 2], [1, 2])):
        for row, chosen in zip(
            rows, act(together, observations[rows, steps[rows]], rows), strict=True
        ):
            actions[row].append(chosen)
        steps[rows] += 1
    for row in range(3):
        alone, state = open_session(services, bundle, VECTOR, TORQUES, 1), None
        for observation, chosen in zip(observations[row], actions[row], strict=False):
            due, state = model.predict(observation, state, deterministic=True)
            assert chosen == pytest.approx(due, abs=1e-4)
            assert np.array_equal(chosen, act(alone, observation[None])[0])


def test_a_masked_policy_gets_its_masks_or_is_refused(services, tmp_path):
    model = tiny("MaskablePPO")
    bundle, observations = saved(model, tmp_path), sample(VECTOR, COUNT)
    masks = np.arange(4) != model.predict(observations, deterministic=True)[0][:, None]
    session = open_session(services, bundle, VECTOR, CHOICE, COUNT, masks=True)
    actions = act(session, {"observation": observations, "action_mask": masks})
    assert np.array_equal(
        actions, model.predict(observations, action_masks=masks, deterministic=True)[0]
    )
    with pytest.raises(SetupError, match="action_masks"):
        open_session(services, bundle, VECTOR, CHOICE, COUNT)


@pytest.mark.parametrize("live", [True, False])
def test_normalisation_and_frame_stack_match_the_vector_wrappers(local, tmp_path, live):
    plain = VecNormalize(DummyVecEnv([lambda: Noisy(VECTOR, TORQUES)]), clip_obs=1.5)
    plain.obs_rms.update(np.random.default_rng(0).normal(1, 0.5, (50, 5)))
    plain.training = False
    env = VecFrameStack(plain, 3)
    model = tiny("PPO", action=TORQUES, env=env)
    plain.save(tmp_path / "vecnormalize.pkl")
    bundle = live_model_bundle(model) if live else saved(model, tmp_path, frame_stack=3)
    session, stacked = open_session(local, bundle, VECTOR, TORQUES, 1), env.reset()
    for _ in range(6):
        due, _ = model.predict(stacked, deterministic=True)
        assert act(session, plain.get_original_obs()) == pytest.approx(due, abs=1e-4)
        stacked, *_ = env.step(due)


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("is_dict", [True, False])
def test_normalisation_outside_the_frame_stack_matches_too(local, tmp_path, live, is_dict):
    space = spaces.Dict({"near": VECTOR, "far": spaces.Box(0, 9, (2, 2))}) if is_dict else VECTOR
    raw = DummyVecEnv([lambda: Noisy(space, TORQUES)])
    env = VecNormalize(VecFrameStack(raw, 3), norm_obs_keys=["far"] if is_dict else None)
    model = tiny("SAC", MIXED if is_dict else VECTOR, env=env).learn(20)
    env.save(tmp_path / "vecnormalize.pkl")
    env.training = False
    bundle = live_model_bundle(model) if live else saved(model, tmp_path, frame_stack=3)
    session, seen = open_session(local, bundle, space, TORQUES, 1), env.reset()
    for _ in range(5):
        due, _ = model.predict(seen, deterministic=True)
        assert act(session, raw._obs_from_buf()) == pytest.approx(due, abs=1e-4)
        seen, *_ = env.step(due)


def test_a_missing_frame_stack_shows_both_shapes(local, tmp_path):
    model = tiny("PPO", env=VecFrameStack(DummyVecEnv([lambda: Noisy(VECTOR, CHOICE)]), 2))
    bundle = saved(model, tmp_path)
    with pytest.raises(SetupError, match=r"Box\(10,\).*Box\(5,\).*frame_stack: 2"):
        open_session(local, bundle, VECTOR, CHOICE, 1)
    for observation, action in [(spaces.Box(-2, 2, (4,)), CHOICE), (VECTOR, TORQUES)]:
        with pytest.raises(SetupError, match="wrappers") as raised:
            open_session(local, bundle, observation, action, 1)
        assert "stack" not in str(raised.value)


def test_stochastic_choices_follow_the_policys_distribution_and_the_episodes_seed(local, tmp_path):
    model, count = tiny("PPO"), 4_000
    bundle, same = saved(model, tmp_path), sample(VECTOR, 1).repeat(count, axis=0) / 4
    first, again = (
        act(open_session(local, bundle, VECTOR, CHOICE, count, stochastic=True), same)
        for _ in range(2)
    )
    due = model.policy.get_distribution(torch.tensor(same[:1])).distribution.probs[0].tolist()
    assert np.bincount(first, minlength=4) / count == pytest.approx(due, abs=0.03)
    assert np.array_equal(first, again)


def test_stochastic_torques_follow_the_policys_distribution(local, tmp_path):
    model, count = tiny("SAC", action=TORQUES), 4_000
    same = sample(VECTOR, 1).repeat(count, axis=0) / 4
    session = open_session(local, saved(model, tmp_path), VECTOR, TORQUES, count, stochastic=True)
    actions, due = act(session, same), model.predict(same)[0]
    assert actions.mean(axis=0) == pytest.approx(due.mean(axis=0), abs=0.08)
    assert actions.std(axis=0) == pytest.approx(due.std(axis=0), rel=0.1)


def test_gsde_acts_deterministically_and_is_refused_by_name_otherwise(local, tmp_path):
    model = tiny("SAC", action=TORQUES, use_sde=True)
    bundle, observations = saved(model, tmp_path), sample(VECTOR, COUNT)
    actions = act(open_session(local, bundle, VECTOR, TORQUES, COUNT), observations)
    assert actions == pytest.approx(model.predict(observations, deterministic=True)[0], abs=1e-4)
    with pytest.raises(SetupError, match="gSDE"):
        open_session(local, bundle, VECTOR, TORQUES, 1, stochastic=True)
