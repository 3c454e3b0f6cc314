# Written by `make reference`, from the signatures that the package has at run time.

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from policyfuzz.campaign import Campaign
from policyfuzz.server import Server as _Server
from policyfuzz_services.domain.errors import InfrastructureError, PolicyfuzzError, SetupError
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.init.generate import InitResult
from policyfuzz_services.jobs.compare.models import Ranking
from policyfuzz_services.jobs.envelope.models import Envelope
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.monitor.models import Evaluation
from policyfuzz_services.jobs.regress.models import Regression
from policyfuzz_services.jobs.repair.models import Repair
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.signoff.models import Signoff
from policyfuzz_services.jobs.triage.models import ExampleReplay, Triage
from policyfuzz_services.monitor.service import SafetyMonitor

__all__ = [
    "Campaign",
    "InfrastructureError",
    "PolicyfuzzError",
    "SafetyMonitor",
    "Server",
    "SetupError",
    "check",
    "compare",
    "envelope",
    "estimate",
    "evaluate_monitor",
    "init",
    "regress",
    "repair",
    "replay",
    "replay_mode",
    "report",
    "resume",
    "run",
    "signoff",
    "study",
    "train_monitor",
    "triage",
]

class Server(_Server):
    """The deployment at HOST:PORT. Its campaigns and jobs go on without their client.

    The token and the certificate authority come from POLICYFUZZ_TOKEN and POLICYFUZZ_TLS_CA.
    """
    def check(  # type: ignore[override]
        self,
        file: Path | str | None = None,
        *,
        trust_code: bool = False,
        progress: Callable[[str], None] | None = None,
        statistics: Path | str | bool | None = None,
        scene: Path | str | None = None,
        env: object = None,
        strategy: str | None = None,
        settings: Mapping[str, Any] | None = None,
        tests: int | str | None = None,
        time: float | str | None = None,
        seed: int | str | None = None,
        env_seed: int | str | None = None,
        vary_env_seed: bool | None = None,
        batch_size: int | str | None = None,
        lag: int | str | None = None,
        initial_size: int | str | None = None,
        workers: int | str | None = None,
        keep_megabytes: float | str | None = None,
        memory_gigabytes: float | str | None = None,
        max_errors: int | str | None = None,
        force: bool | None = None,
        accept: Sequence[str] | str | None = None,
        agent: object = None,
        validator: object = None,
        out: Path | str | None = None,
        unconfirmed: Mapping[str, Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
        horizon: int | str | None = None,
        inputs: Mapping[str, Any] | None = None,
        crash: object = None,
        wrappers: object = None,
        descriptor: object = None,
        step_timeout: float | str | None = None,
        one_at_a_time: bool | None = None,
        disturbances: Mapping[str, Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        requirements: Mapping[str, Any] | None = None,
        observation_names: Sequence[str] | None = None,
        step_seconds: float | str | None = None,
        robot: Mapping[str, Any] | None = None,
        script: Mapping[str, Any] | None = None,
        horizon_seconds: float | str | None = None,
        suite: Mapping[str, Any] | None = None,
    ) -> list[Finding]:
        """Examines a set-up on the server, and returns the findings, as `policyfuzz.check` does
        here.
        """
    def submit(  # type: ignore[override]
        self,
        file: Path | str | None = None,
        *,
        name: str | None = None,
        trust_code: bool = False,
        statistics: Path | str | bool | None = None,
        scene: Path | str | None = None,
        env: object = None,
        strategy: str | None = None,
        settings: Mapping[str, Any] | None = None,
        tests: int | str | None = None,
        time: float | str | None = None,
        seed: int | str | None = None,
        env_seed: int | str | None = None,
        vary_env_seed: bool | None = None,
        batch_size: int | str | None = None,
        lag: int | str | None = None,
        initial_size: int | str | None = None,
        workers: int | str | None = None,
        keep_megabytes: float | str | None = None,
        memory_gigabytes: float | str | None = None,
        max_errors: int | str | None = None,
        force: bool | None = None,
        accept: Sequence[str] | str | None = None,
        agent: object = None,
        validator: object = None,
        out: Path | str | None = None,
        unconfirmed: Mapping[str, Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
        horizon: int | str | None = None,
        inputs: Mapping[str, Any] | None = None,
        crash: object = None,
        wrappers: object = None,
        descriptor: object = None,
        step_timeout: float | str | None = None,
        one_at_a_time: bool | None = None,
        disturbances: Mapping[str, Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        requirements: Mapping[str, Any] | None = None,
        observation_names: Sequence[str] | None = None,
        step_seconds: float | str | None = None,
        robot: Mapping[str, Any] | None = None,
        script: Mapping[str, Any] | None = None,
        horizon_seconds: float | str | None = None,
        suite: Mapping[str, Any] | None = None,
    ) -> Summary:
        """Uploads the policies and starts a campaign; the options are those of `policyfuzz.run`."""

def check(
    file: Path | str | None = None,
    *,
    against: Path | str | None = None,
    args: Sequence[str] = (),
    command: str | Sequence[str] = (),
    unneeded: str | Sequence[str] = (),
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    tests: int | str | None = None,
    time: float | str | None = None,
    seed: int | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    accept: Sequence[str] | str | None = None,
    agent: object = None,
    validator: object = None,
    out: Path | str | None = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> list[Finding]:
    """Examines the set-up that `run` would get, and returns what passed and what did not.

    Args:
        against: A sim2sim script, or a deployment's log as an `.npz` or a CSV. The file's robot
            and agent are then compared with that instead, and each difference is a finding.
        args: The script's command-line arguments. It is run from the current directory.
        command: The script's variable that holds the speed command, or one for each speed.
        unneeded: Modules that the script imports but does not need.
        progress: Called with the name of each check as it begins.
    """

def compare(
    file: Path | str | None = None,
    agents: Sequence[object] | None = None,
    *,
    out: Path | str | None = None,
    tests: int | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    time: float | str | None = None,
    seed: int | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    accept: Sequence[str] | str | None = None,
    agent: object = None,
    validator: object = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Ranking:
    """Rank checkpoints by their failures on the same cases.

    Args:
        file: FILE: a campaign file, which the other arguments override.
        out: The folder for the results. Default: in campaigns/.
        agents: A checkpoint, as for run, a folder of them, or a robot's campaign file; repeat for
            more.
        tests: Cases for each agent. Default: by the environment's speed.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
    """

def envelope(
    file: Path | str | None = None,
    *,
    out: Path | str | None = None,
    tests: int | str | None = None,
    tolerate: float | str | None = None,
    seed: int | str | None = None,
    accept: Sequence[str] | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    time: float | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    agent: object = None,
    validator: object = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Envelope:
    """Find how much of each disturbance an agent tolerates.

    FILE may be a campaign's folder, whose report then shows the result.

    Args:
        file: FILE: a campaign file, which the other arguments override.
        out: The folder for the results. Default: in campaigns/.
        tests: The most episodes. Default: enough to see windows of a tenth of a side.
        tolerate: The failure rate for which limits hold. Default: 5%.
        seed: Seeds the cases.
        accept: Waive the notice with this code; repeat it for more.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
    """

def estimate(
    file: Path | str | None = None,
    *,
    out: Path | str | None = None,
    junit: Path | str | None = None,
    tests: int | str | None = None,
    method: Literal["auto", "monte-carlo", "importance", "subset"] | None = None,
    at_most: float | str | None = None,
    seed: int | str | None = None,
    accept: Sequence[str] | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    time: float | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    agent: object = None,
    validator: object = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Estimate:
    """Measure how often an agent fails, with a 95% interval.

    FILE may be a campaign's folder, whose report then shows the result.

    Args:
        file: FILE: a campaign file, which the other arguments override.
        out: Store the result in this folder, from which an interrupted estimate continues.
        junit: Write the gate as JUnit XML.
        tests: The most episodes. Default: 1000, and up to 20000 if failures are rare.
        method: auto samples by a learned risk if failures are rare. Default: auto.
        at_most: The gate passes only if the failure rate is shown to be below this.
        seed: Seeds the cases.
        accept: Waive the notice with this code; repeat it for more.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
    """

def evaluate_monitor(
    path: Path | str,
    *monitors: Path | str,
    episodes: int | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> list[Evaluation]:
    """Score monitors, by default those in DIR, on episodes that they have never seen.

    Args:
        path: A campaign or a study.
        monitors: The monitors' files; by default the folder's own.
        episodes: Held-out crashes, and as many passes, to follow from start to end. Default: 2000;
            todynet: 0.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def init(
    source: Path | str,
    out: Path | str = "campaign.yaml",
    *,
    agent: Path | str | None = None,
    scene: Path | str | None = None,
    motion: Path | str | None = None,
    args: Sequence[str] = (),
    command: str | Sequence[str] = (),
    unneeded: str | Sequence[str] = (),
    keep_script: bool = False,
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> InitResult:
    """Writes a campaign file with mild disturbances. Of all sources, it runs only a script.

    Args:
        source: An environment id, an RL Zoo or Hub folder, a robot's deployment file or policy,
            or a sim2sim script, which is run from the current directory.
        agent: The policy, where `source` names none or another.
        scene: The same for a robot's MJCF or URDF file.
        motion: The same for the motion that a tracking policy follows.
        args: The script's command-line arguments.
        command: The script's variable that holds the speed command, or one for each speed.
        unneeded: Modules that the script imports but does not need.
        keep_script: Has the file run the script itself, and derives no adapter.
        trust_code: Lets the script run.
        progress: Called with the name of each step of deriving an adapter.
    """

def regress(
    path: Path | str,
    agent: object,
    *,
    junit: Path | str | None = None,
    statistics: Path | str | None = None,
    old_agent: object = None,
    strict: bool = False,
    cases: int | str | None = None,
    crashes: int | str | None = None,
    passes: int | str | None = None,
    margin: float | str | None = None,
    alpha: float | str = 0.05,
    env_seed: str | int | None = None,
    seed: int | str = 0,
    accept: Sequence[str] | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> Regression:
    """Run a new agent against a campaign's own; exit with 1 unless it is shown to be no worse.

    Args:
        path: The campaign of the old agent.
        junit: Write the gate as JUnit XML.
        agent: The new agent, as for run; or a .yaml file with only `agent`, or a robot's campaign
            file.
        statistics: The new agent's vecnormalize.pkl.
        old_agent: The campaign's own agent, if that was passed to `run` as a function.
        strict: Also fail the gate if any stored case crashes.
        cases: Fresh cases for the gate. Default: by the environment's speed.
        crashes: Stored crashes to run. Default: all.
        passes: Stored passes to run. Default: up to 1000.
        margin: The rise of each failure rate that a pass rules out. Default: 5%.
        alpha: The gate's rate of false alarms.
        env_seed: The environment seed of the fresh cases. Default: vary, or the campaign's if that
            is not 0.
        seed: Seeds the fresh cases.
        accept: Waive the notice with this code; repeat it for more.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def repair(
    path: Path | str,
    out: Path | str | None = None,
    *,
    method: Literal["practice", "replay", "imitate"] = "practice",
    episodes: int | str | None = None,
    updates: int | str | None = None,
    held_out: int | str = 2000,
    fuzz_tests: int | str | None = None,
    control: bool = False,
    seed: int | str = 0,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> Repair:
    """Train a copy of the agent on a campaign's crashes, and measure whether it got better.

    Args:
        path: A campaign, or a study, each of whose strategies then supplies one repair.
        out: The new checkpoint; for a study, a folder. Default: in DIR/repairs.
        method: How to train; replay is the published recipe.
        episodes: Episodes to train on. Default: 40000; imitate: 4000.
        updates: Gradient steps of the method replay. Default: 50000.
        held_out: Cases on which the result is measured.
        fuzz_tests: The size of the fresh campaigns; 0 for none. Default: up to a minute's.
        control: Also train a copy without the crashes.
        seed: Seeds the cases and the training.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def replay(
    path: Path | str,
    ids: Sequence[int | str] | None = None,
    *,
    video: Path | str | None = None,
    plot: Path | str | None = None,
    signals: Sequence[str] | None = None,
    reruns: int | str = 0,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> Replay:
    """Run stored tests again and compare them with their record; by default the first crash.

    Args:
        path: The campaign.
        ids: The tests. In Python the default is every crash, or the first for a video or a plot.
        video: Film one test: .gif, .mp4, or .zip for frames.
        plot: Plot one test's signals, as .png.
        signals: Add a signal to the plot, such as joint.left_knee_joint.torque.
        reruns: For a stochastic agent, also run each test so many times with other noise.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def replay_mode(
    path: Path | str,
    mode: int | str,
    *,
    video: Path | str | None = None,
    plot: Path | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> ExampleReplay:
    """Run the example of a stored failure mode again.

    Args:
        path: A campaign with a triage.
        mode: Only run the example of the mode with this number again.
        video: With --replay: film the example, as .gif or .mp4.
        plot: With --replay: plot the example's signals, as .png.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def report(
    *paths: Path | str,
    out: Path | str | None = None,
    exact: bool = False,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Report:
    """Write an HTML report of a campaign, a study, or several studies pooled.

    Args:
        paths: A campaign, a study, or several studies.
        out: The report's file. Default: DIR/report.html.
        exact: Cluster every crash, however many, and not a seeded sample; this is slow.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
    """

def resume(
    path: Path | str,
    *,
    workers: int | None = None,
    memory_gigabytes: float | None = None,
    trust_code: bool = False,
    progress: Callable[[Summary], None] | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> Campaign:
    """Continues a campaign. Functions that were passed to `run` are passed again, as then."""

def run(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    progress: Callable[[Summary], None] | None = None,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    tests: int | str | None = None,
    time: float | str | None = None,
    seed: int | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    accept: Sequence[str] | str | None = None,
    agent: object = None,
    validator: object = None,
    out: Path | str | None = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Campaign:
    """Runs a campaign in this process and its workers.

    The other arguments are the keys of a campaign file and of its `env`. `env` may also be a
    function that makes the environment; `agent` and `validator` a Stable-Baselines3 model or a
    function; `crash` and `descriptor` a function.

    Args:
        file: A campaign file, which the other arguments override.
        trust_code: Lets a model file run code of its own while it is converted.
        progress: Called with the summary several times a second.

    Raises:
        SetupError: The set-up is wrong.
        InfrastructureError: The campaign broke. What it had found is in its directory.
    """

def signoff(
    file: Path | str | None = None,
    *,
    out: Path | str | None = None,
    junit: Path | str | None = None,
    tests: int | str | None = None,
    time: float | str | None = None,
    tolerate: float | str | None = None,
    at_most: float | str | None = None,
    fail_on: Literal["any", "avoidable"] | None = None,
    accept: Sequence[str] | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    agent: object = None,
    validator: object = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Signoff:
    """Run a campaign, its triage, the envelope and the estimate, and write one report.

    FILE may be the folder of a finished campaign, or of a sign-off to continue.

    Args:
        file: FILE: a campaign file, which the other arguments override.
        out: The folder for the results. Default: in campaigns/.
        junit: Write the gate as JUnit XML.
        tests: The budget of all the stages, in tests.
        time: The budget of all the stages, in time. Default: the file's, or up to 8m.
        tolerate: The failure rate for which limits hold. Default: 5%.
        at_most: The gate passes only if the failure rate is shown to be below this.
        fail_on: The kind of failure that fails the gate, in whichever stage it occurs.
        accept: The codes of the notices to waive, besides those that the campaign file names.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
    """

def study(
    file: Path | str | None = None,
    *,
    strategies: Sequence[str] | str | None = None,
    repeats: int | str | None = None,
    out: Path | str | None = None,
    server: str | None = None,
    progress: Callable[[Summary], None] | None = None,
    trust_code: bool = False,
    statistics: Path | str | bool | None = None,
    scene: Path | str | None = None,
    env: object = None,
    strategy: str | None = None,
    settings: Mapping[str, Any] | None = None,
    tests: int | str | None = None,
    time: float | str | None = None,
    seed: int | str | None = None,
    env_seed: int | str | None = None,
    vary_env_seed: bool | None = None,
    batch_size: int | str | None = None,
    lag: int | str | None = None,
    initial_size: int | str | None = None,
    workers: int | str | None = None,
    keep_megabytes: float | str | None = None,
    memory_gigabytes: float | str | None = None,
    max_errors: int | str | None = None,
    force: bool | None = None,
    accept: Sequence[str] | str | None = None,
    agent: object = None,
    validator: object = None,
    unconfirmed: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    horizon: int | str | None = None,
    inputs: Mapping[str, Any] | None = None,
    crash: object = None,
    wrappers: object = None,
    descriptor: object = None,
    step_timeout: float | str | None = None,
    one_at_a_time: bool | None = None,
    disturbances: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    requirements: Mapping[str, Any] | None = None,
    observation_names: Sequence[str] | None = None,
    step_seconds: float | str | None = None,
    robot: Mapping[str, Any] | None = None,
    script: Mapping[str, Any] | None = None,
    horizon_seconds: float | str | None = None,
    suite: Mapping[str, Any] | None = None,
) -> Report:
    """Compare strategies under one budget, and write the report.

    Options override the study FILE. To continue a study, or to add repeats or strategies, give its
    folder as FILE or repeat the command with the same --out.

    Args:
        file: FILE: a campaign file, which the other arguments override.
        strategies: The strategies to compare; random always joins.
        repeats: Campaigns of each strategy. Default: 10.
        out: The study's folder. Default: in campaigns/.
        server: The HOST:PORT at which to run the job.
        progress: Called with the summary of the campaign that is running.
        trust_code: Run code that a model file or a stored campaign names.
    """

def train_monitor(
    path: Path | str,
    out: Path | str | None = None,
    *,
    episodes: int | str | None = None,
    model: Literal["early", "todynet"] = "early",
    lead: int | str = 20,
    false_alarms: float | str | None = None,
    strategy: str | None = None,
    matrix: bool = False,
    epochs: int | str | None = None,
    batch_size: int | str | None = None,
    learning_rate: float | str | None = None,
    seed: int | str | None = None,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> list[Evaluation]:
    """Train a monitor on a campaign or a study, and score it on held-out episodes.

    Args:
        path: A campaign or a study.
        out: The new monitor. Default: in DIR/monitors.
        episodes: Held-out crashes, and as many passes, to follow from start to end. Default: 2000;
            todynet: 0.
        model: The kind of monitor; todynet is the study's.
        lead: The warning time to aim at.
        false_alarms: For early: the share of passing episodes that may have an alarm. Default:
            0.02.
        strategy: Learn from this strategy of a study alone.
        matrix: Train one monitor for each strategy of a study.
        epochs: Passes over the training data. Default: 20; todynet: 100.
        batch_size: For todynet: windows in one gradient step. Default: 512.
        learning_rate: For todynet: the optimiser's learning rate. Default: 0.0001.
        seed: Seeds the training. Default: 0; todynet: 42.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """

def triage(
    path: Path | str,
    *,
    cases: int | str | None = None,
    reruns: int | str | None = None,
    noise: float | str | None = None,
    nominal: Mapping[str, Any] | None = None,
    seed: int | str = 0,
    server: str | None = None,
    progress: Callable[[str, float], None] | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    env: object = None,
    agent: object = None,
    validator: object = None,
    crash: object = None,
    descriptor: object = None,
    wrappers: object = None,
) -> Triage:
    """Group a campaign's crashes into failure modes by cause, each with a rule and an example.

    Args:
        path: The campaign, in which the result is stored.
        cases: Fresh cases for each rule; the search for causes gets a multiple of them. Default: by
            the environment's speed.
        reruns: Reruns of a crash with action noise. Default: 4.
        noise: A share of a real action's range, or the chance of a random discrete action. Default:
            0.001, or 0.01.
        nominal: The value toward which one coordinate is shrunk. Default: its nominal value.
        seed: Seeds the fresh cases.
        server: The HOST:PORT at which to run the job.
        progress: Called with the stage of the work and the share of it that is done.
        trust_code: Run code that a model file or a stored campaign names.
        workers: Worker processes; by default one per core.
    """
