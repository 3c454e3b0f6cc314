"""The evaluator against rtamt and against margins worked out by hand, and the errors."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator
from policyfuzz_services.domain.times import Clock

STEPS = 60


def evaluation(text, signals=None, **traces):
    requirements = Requirements({"it": text}, signals or {}, Clock(0.1))
    read = {(name,): np.array(values, float, ndmin=2) for name, values in traces.items()}
    return FormulaEvaluator(requirements, read), requirements.formulas["it"].root


def margin(text, signals=None, **traces):
    evaluated, root = evaluation(text, signals, **traces)
    return evaluated.margin(root)[0, 0]


numbers = st.recursive(
    st.sampled_from(["x", "y"]),
    lambda inner: st.one_of(
        st.builds("abs({})".format, inner),
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
    ),
    max_leaves=3,
)
comparisons = st.builds(
    "({} {} {})".format, numbers, st.sampled_from(["<", "<=", ">", ">="]), st.integers(0, 2)
)
windows = st.builds(lambda a, n: f"[{a},{a + n}]", st.integers(0, 3), st.integers(0, 5))
temporal = st.sampled_from(["always", "eventually"])
formulas = st.recursive(
    comparisons,
    lambda inner: st.one_of(
        st.builds("(not {})".format, inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or", "implies"]), inner),
        st.builds("({}{}({}))".format, temporal, windows, inner),
        st.builds("({} until{} {})".format, inner, windows, inner),
    ),
    max_leaves=5,
).filter(lambda text: text.count("[") <= 5)
unbounded = st.one_of(
    st.builds("{}({})".format, temporal, comparisons),
    st.builds("({} until {})".format, comparisons, comparisons),
    st.builds("{}({}({}))".format, temporal, temporal, comparisons),
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.builds("{}{}({})".format, temporal, windows, formulas) | unbounded, st.integers(0, 99))
def test_margins_are_rtamt_s_where_no_window_is_cut(text, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import rtamt

    xs, ys = np.random.default_rng(seed).normal(size=(2, 3, STEPS))
    evaluated, root = evaluation(text, x=xs, y=ys)
    oracle = rtamt.StlDiscreteTimeOfflineSpecification()
    oracle.declare_var("x", "float")
    oracle.declare_var("y", "float")
    oracle.spec = text
    oracle.parse()
    for x, y, found in zip(xs, ys, evaluated.margin(root)[:, 0], strict=True):
        due = oracle.evaluate({"time": list(range(STEPS)), "x": x.tolist(), "y": y.tolist()})
        assert found == pytest.approx(due[0][1], abs=1e-12)


@pytest.mark.parametrize(
    ("text", "due"),
    [
        ("always(x < 5)", 1),
        ("always(0 < x < 3.5)", -0.5),
        ("always[0, 0.1s](x < 5)", 3),
        ("always[2, 99](x > 0)", 3),
        ("mean(x) > 2", 0.5),
        ("mean[1, 2](x) > 2", 0.5),
        ("rms(x) < 3", 3 - 7.5**0.5),
        ("always(rate(x) < 12)", 2),
        ("always(max(x, 2.5) - min(x, 2) > sqrt(0.25))", 0),
        ("eventually(x > 9)", -5),
        ("eventually[0, 3](x > 9)", -5),
        ("always(double < 9)", 1),
    ],
)
def test_a_margin_by_hand(text, due):
    assert margin(text, {"double": "2 * x"}, x=[1, 2, 3, 4]) == pytest.approx(due)


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        ("eventually[0, 4](x > 9)", True),
        ("not always[0, 4](x < 9)", True),
        ("always(x > 3 implies eventually[0, 1](x < 0))", True),
        ("always(x > 2 implies eventually[0, 1](x < 0))", False),
        ("(x < 9) until[0, 9] (x > 9)", True),
        ("(x < 3) until[0, 9] (x > 9)", False),
    ],
)
def test_an_obligation_with_time_left_is_not_broken(text, is_met):
    assert (margin(text, x=[1, 2, 3, 4]) >= 0) == is_met


def test_a_requirement_is_broken_from_the_step_at_which_that_is_known():
    beside_a_window = "always(x < 2.5 and x > 0 and mean[0, 2](x) < 9 and x < 8)"
    for text in ("always(x < 2.5)", "always(eventually[0, 1](x < 1.5))", beside_a_window):
        evaluated, root = evaluation(text, x=[1, 2, 3, 4, 5])
        assert evaluated.steps_until_broken(root).tolist() == [3]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("always(x < )", r"column 12"),
        ("always(x < 1", r"column 13"),
        ("always(x < 1 && x > 0)", r"column 14.*write `and`"),
        ("always(abz(x) < 1)", r"column 8.*abs"),
        ("always[3, 1](x < 1)", "ends before it starts"),
        ("x < 1", "first step alone"),
        ("mean(x)", "compare it"),
        ("always(1 < 2)", "reads no signal"),
        ("always(loop < 1)", "defined by itself"),
        ("__import__('os').system('true')", "column"),
    ],
)
def test_a_wrong_formula_is_pointed_at(text, said):
    with pytest.raises(SetupError, match=said):
        margin(text, {"loop": "loop + 1"} if "loop" in text else {}, x=[1])


@pytest.mark.parametrize(
    "text",
    ["always(" + "x + " * 600 + "x < 1)", "not " * 400 + "always(x < 1)"],
    ids=["long", "deep"],
)
def test_a_formula_past_a_limit_is_refused(text):
    with pytest.raises(LimitError, match="the limit is"):
        margin(text, x=[1])
