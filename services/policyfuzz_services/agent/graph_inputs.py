"""Pairs each observation input of a graph with the environment's tensor for it."""

from policyfuzz_services.agent.bundle import NOISE, STATE, Bundle, Ports
from policyfuzz_services.agent.graph import Graph
from policyfuzz_services.agent.preprocessing import Preprocessor, stacked_frames
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import Spaces, TensorSpec


def connect(graph: Graph, bundle: Bundle, spaces: Spaces) -> dict[str, Preprocessor]:
    """Returns a preprocessor by the name of each input, or says how the two differ."""
    trained, ports = bundle.description.spaces, bundle.description.ports or Ports()
    others = ports.state.keys() | ports.constants.keys()
    inputs = [n for n in graph.shapes if not n.startswith((NOISE, STATE)) and n not in others]
    offered = {spec.name: spec for spec in spaces.observations}
    if trained is None and not ports.inputs and len(inputs) == len(offered) == 1:
        offered = {inputs[0]: spaces.observations[0]}
    given = {n: offered[key] for n in inputs if (key := ports.inputs.get(n, n)) in offered}
    due = {
        name: graph.shapes[name] if trained else _row_shape(graph.whole_shapes[name], spec)
        for name, spec in given.items()
    }
    preprocessors = {name: Preprocessor(spec, bundle, due[name]) for name, spec in given.items()}
    complete = len(given) == len(inputs)
    matching = complete and (trained is None or _same_meaning(trained, given, spaces.action))
    if matching and all(preprocessor.fits for preprocessor in preprocessors.values()):
        for name, preprocessor in preprocessors.items():
            if not preprocessor.statistics_fit:
                raise SetupError(
                    f"The normalisation statistics have the shape {preprocessor.statistics_shape}, "
                    f"but the environment's {given[name].name!r} is {given[name]}; name those that "
                    "the policy was trained with."
                )
        return preprocessors

    frames = bundle.description.frame_stack
    counts = {stacked_frames(spec.shape, due[name]) for name, spec in given.items()}
    if matching and len(counts) == 1 and (count := counts.pop()) and count != frames:
        advice = (
            f"if it was trained with a frame stack, declare `frame_stack: {count}` with the policy "
            "in a campaign file"
        )
    elif trained is None and not complete:
        advice = (
            "say which observation each input takes under the policy's `onnx.inputs` in a campaign "
            "file, and pair inputs of recurrent state with their outputs under `onnx.state`"
        )
    else:
        advice = (
            "check the environment's name and arguments, and declare the wrappers that the policy "
            "was trained with in a campaign file"
        )
    own = trained or f"the inputs { ({name: graph.whole_shapes[name] for name in inputs}) }"
    stacked = f" (stacked {frames} times for the policy)" if frames > 1 else ""
    raise SetupError(f"The policy has {own}, but the environment has {spaces}{stacked}; {advice}.")


def _row_shape(whole: tuple[object, ...], spec: TensorSpec) -> tuple[object, ...]:
    """An input's shape without the axes for the batch and for time, which it may lack."""
    extra = len(whole) - len(spec.shape)
    fixed = [size for size in whole[: max(extra, 0)] if isinstance(size, int) and size != 1]
    # Behind a batch axis, a longer one is part of the observation, such as a window of steps.
    return whole[extra:] if extra in (0, 1) or (extra > 1 and not fixed) else whole[1:]


def _same_meaning(trained: Spaces, given: dict[str, TensorSpec], action: TensorSpec) -> bool:
    pairs = [(spec, given[spec.name]) for spec in trained.observations if spec.name in given]
    return trained.action.shape == action.shape and all(
        due.kind == other.kind and ("discrete" not in due.kind or due.choices == other.choices)
        for due, other in [*pairs, (trained.action, action)]
    )
