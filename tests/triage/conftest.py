import pytest

import policyfuzz
from policyfuzz import triage
from tests.triage import toy_environment


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The folder of a campaign on the toy, and its triage."""
    out = tmp_path_factory.mktemp("planted") / "it's here"
    policyfuzz.run(
        env=toy_environment.env(),
        agent=toy_environment.named("reckless"),
        validator=toy_environment.named("careful"),
        strategy="random",
        env_seed="vary",
        tests=1_200,
        workers=1,
        force=True,
        out=out,
    )
    return out, triage(out, cases=250, nominal={"wind": 0.5}, workers=1, trust_code=True)
