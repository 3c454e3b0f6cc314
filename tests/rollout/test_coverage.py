"""A requirement that could not be broken has not been shown to hold."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import LimitError
from policyfuzz_services.domain.formulas.coverage import Coverage, CoverageAnalysis
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator
from policyfuzz_services.domain.times import Clock
from tests.rollout.courier import courier, named

NOT_RAISED, OPEN, MET_EARLY, BREAKABLE = Coverage


def evaluated(text, is_final=False, **traces):
    requirements = Requirements({"it": text}, {}, Clock(0.1))
    read = {(name,): np.array(values, float, ndmin=2) for name, values in traces.items()}
    read[("step",)] = np.indices(read["x",].shape, float)[1]
    return requirements, FormulaEvaluator(requirements, read, is_final)


def coverage(text, is_final=False):
    requirements, evaluation = evaluated(text, is_final, x=[1, 2, 3, 4], no=[0, 0, 0, 0])
    analysis = CoverageAnalysis(requirements, evaluation)
    return [analysis.classify(conjunct)[0] for conjunct in requirements.conjuncts["it"]]


def verdict(text, is_final=False):
    requirements, evaluation = evaluated(text, is_final, x=[1, 2, 3, 4])
    return evaluation.verdict(requirements.formulas["it"].root)[0]


@pytest.mark.parametrize(
    ("text", "due"),
    [
        ("always(not no)", [BREAKABLE]),
        ("always(0 < x < 9 and not no)", [BREAKABLE]),
        ("always(not (no and x > 9))", [BREAKABLE]),
        ("always(x < 9 or not no)", [BREAKABLE]),
        ("always[3, 9](x < 9)", [BREAKABLE]),
        ("always[4, 9](x < 9)", [OPEN]),
        ("always[4, end](not no)", [OPEN]),
        ("not eventually[4, 9](no)", [OPEN]),
        ("mean[3, 9](x) > 0", [BREAKABLE]),
        ("mean[4, 9](x) > 0", [OPEN]),
        ("eventually(mean[1, 2](x) > 9)", [OPEN]),
        ("eventually(mean[1, 2](x) > 2)", [MET_EARLY]),
        ("eventually[0, 4](x > 3)", [BREAKABLE]),
        ("eventually[0, 5](x > 3)", [MET_EARLY]),
        ("eventually[0, 5](x > 9)", [OPEN]),
        ("(x < 9) until[0, 9] (x > 9)", [OPEN]),
        ("(x < 2) until[0, 9] (x > 9)", [BREAKABLE]),
        ("always(no implies x > 9)", [NOT_RAISED]),
        ("always(not no or x > 9)", [NOT_RAISED]),
        ("not eventually(no and not x > 9)", [NOT_RAISED]),
        ("always(x > 4 implies no)", [NOT_RAISED]),
        ("always(x >= 4 implies not no)", [BREAKABLE]),
        ("always(step < 9 or not no)", [NOT_RAISED]),
        ("always(step < 2 or not no)", [BREAKABLE]),
        ("eventually(no) implies always(x < 0)", [NOT_RAISED]),
        ("always(x > 1 implies eventually[0, 2](x > 3))", [BREAKABLE]),
        ("always(x > 2 implies eventually[0, 2](x > 3))", [MET_EARLY]),
        ("always(x > 2 implies eventually[0, 2](no))", [OPEN]),
        ("always(x > 2 implies always[2, 3](no))", [OPEN]),
        ("always(x < 9) and always[5, 6](x < 9)", [BREAKABLE, OPEN]),
        ("always(x < 9 and (no implies x < 0))", [BREAKABLE, NOT_RAISED]),
        ("always(x > 2 implies (x < 9 and eventually[0, 5](no)))", [BREAKABLE, OPEN]),
        ("not (eventually(no) or eventually[5, 6](no))", [BREAKABLE, OPEN]),
    ],
)
def test_coverage_by_hand(text, due):
    assert coverage(text) == due


def test_a_window_that_an_ending_for_good_leaves_out_does_not_apply():
    assert coverage("always[4, 9](x < 9)", is_final=True) == [NOT_RAISED]
    assert coverage("mean[4, 9](x) > 0", is_final=True) == [NOT_RAISED]


windows = st.just("") | st.builds(lambda a, n: f"[{a},{a + n}]", *[st.integers(0, 4)] * 2)
temporal = st.sampled_from(["always", "eventually"])
formulas = st.recursive(
    st.sampled_from(["x", "y"]),
    lambda inner: st.one_of(
        st.builds("(not {})".format, inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or", "implies"]), inner),
        st.builds("({}{}({}))".format, temporal, windows, inner),
        st.builds("({} until{} {})".format, inner, windows, inner),
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.builds("{}{}({})".format, temporal, windows, formulas), st.booleans())
def test_conjuncts_agree_with_the_whole_on_every_trace(text, is_final):
    traces = np.array(list(itertools.product([0, 1], repeat=8)))
    requirements, evaluation = evaluated(text, is_final, x=traces[:, :4], y=traces[:, 4:])
    parts = [evaluation.verdict(conjunct) for conjunct in requirements.conjuncts["it"]]
    assert (np.min(parts, axis=0) == evaluation.verdict(requirements.formulas["it"].root)).all()


def test_too_many_conjuncts_are_refused():
    signals = {f"s{n + 1}": f"s{n} and s{n}" for n in range(20)} | {"s0": "always(x < 1)"}
    with pytest.raises(LimitError, match="too many parts"):
        Requirements({"it": "s20"}, signals, Clock(0.1))


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        ("always(x < 4)", False),
        ("always(x <= 4)", True),
        ("always(x > 1)", False),
        ("always(x >= 1)", True),
        ("always(not x > 4)", True),
        ("always(not x >= 4)", False),
        ("always(x >= 4 implies x < 0)", False),
        ("mean(x) > 2.5", False),
    ],
)
def test_equal_values_meet_only_a_comparison_that_allows_them(text, is_met):
    assert verdict(text) == (0 if is_met else -1e-9)


@pytest.mark.parametrize(
    ("text", "is_final", "is_met"),
    [
        ("eventually[0, 0.4s](x > 9)", False, False),
        ("not always[0, 0.4s](x < 9)", False, False),
        ("(x < 9) until[0, 4] (x > 9)", False, False),
        ("always(x < 9) and eventually[2, 4](x > 9)", False, False),
        ("eventually[0, 0.5s](x > 9)", False, True),
        ("eventually[0, 0.5s](x > 9)", True, False),
        ("eventually[6, 8](x > 0)", True, False),
        ("always[6, 8](x > 9)", True, True),
        ("always(x > 3 implies eventually[0, 1](x > 9))", True, True),
    ],
)
def test_a_deadline_that_ends_with_the_episode_is_judged(text, is_final, is_met):
    assert (verdict(text, is_final) >= 0) == is_met


def run(services, agent, env):
    """Returns the number of crashes in 60 random episodes, and the codes that block a pass."""
    policy = services.stored(function_bundle(named(agent)))
    summary = services.run(
        env=env, agent=policy, strategy="random", tests=60, batch_size=60, force=True
    )
    codes = {notice.code for notice in summary.notices if notice.is_blocking}
    return summary.crashes, codes - {"preflight-skipped"}


RECOVERS = "always(info.swerve implies eventually[0, 0.3s](not info.swerve))"
SUCCEEDS = {"terminated": False}


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        ("delivers", courier("eventually[0, 1s](info.delivered)")),
        ("delivers", courier("eventually[0, 9s](info.delivered)")),
        ("swerves_and_recovers", courier(RECOVERS)),
        ("delivers_and_finishes", courier("eventually[0, 0.8s](info.delivered)", crash=SUCCEEDS)),
        ("finishes_with_heavy_loads", courier("always[5, 9](not info.swerve)", crash=SUCCEEDS)),
        (
            "delivers",
            courier(
                "always(lag.active implies eventually[0, 0.4s](info.delivered))",
                disturbances={
                    "lag": {"kind": "action_delay", "by": 1, "at": {"range": [0, 10]}, "lasts": 1}
                },
            ),
        ),
    ],
)
def test_an_ordinary_set_up_passes_with_no_waiver(local, agent, env):
    assert run(local, agent, env) == (0, set())


@pytest.mark.parametrize(
    ("agent", "env", "due"),
    [
        ("rides", courier("always[2s, 3s](not info.swerve)"), "requirement-untested"),
        ("rides", courier("mean[2s, 3s](info.swerve) < 0.5"), "requirement-untested"),
        ("rides", courier(RECOVERS), "requirement-untested"),
        ("rides", courier(f"always(not info.swerve) and {RECOVERS}"), "requirement-untested"),
        ("swerves_at_the_end", courier(RECOVERS), "requirement-untested"),
        ("delivers_light_loads", courier("eventually[0, 2s](info.delivered)"), "requirement-open"),
        ("gives_up_on_heavy_loads", courier("eventually[0, 8](info.delivered)"), "cut-short"),
        ("gives_up_on_heavy_loads", courier(), "cut-short"),
        ("finishes_with_heavy_loads", courier("always(reward > 0)", crash=None), "unjudged-ending"),
    ],
)
def test_what_was_not_shown_blocks_a_pass(local, agent, env, due):
    assert run(local, agent, env) == (0, {due})


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        ("delivers_light_loads", courier("eventually[0, 1s](info.delivered)")),
        ("finishes_with_heavy_loads", courier("eventually[0, 8](info.delivered)", crash=SUCCEEDS)),
        ("gives_up_on_heavy_loads", courier(crash={"truncated_early": True})),
        (
            "gives_up_on_heavy_loads",
            courier("eventually[0, 8](info.delivered)", crash={"truncated_early": False}),
        ),
    ],
)
def test_a_missed_deadline_and_giving_up_are_failures(services, agent, env):
    crashes, codes = run(services, agent, env)
    assert 5 < crashes < 20 and not codes
