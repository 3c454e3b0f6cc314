"""Drafts a robot's campaign file from nothing but its policy's file and its scene."""

from pathlib import Path

from policyfuzz_services.agent.conversion import formats
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.init.policy_sizes import onnx_sizes, torch_sizes
from policyfuzz_services.init.scene_survey import survey_scene
from policyfuzz_services.init.template import template_draft

# Where Unitree's and Isaac Lab's exporters put what a policy's own file lacks.
_DEPLOYMENT_FILES = ("../params/deploy.yaml", "deploy.yaml", "config.yaml")


def policy_draft(policy: Path, scene: Path, has_motion: bool) -> Draft:
    """Drafts the keys that a policy's metadata gives, or else a template. No code of it runs."""
    file_format = formats.detect_format(policy)
    if file_format not in (formats.ONNX, formats.TORCHSCRIPT, formats.RSL_RL):
        raise SetupError(f"{policy} is not ONNX, TorchScript or a checkpoint of rsl_rl.")
    survey, record = survey_scene(scene), None
    if file_format == formats.ONNX:
        # Late, since `import policyfuzz` needs no ONNX library.
        from policyfuzz_services.agent.conversion.onnx_file import load_model
        from policyfuzz_services.init.recorded_policy import find_record, recorded_draft
        from policyfuzz_services.robot.importers.onnx_motion import holds_motion

        model = load_model(policy)
        sizes, record = onnx_sizes(model), find_record(model)
        has_motion |= holds_motion(model.graph)
    else:
        sizes = torch_sizes(policy)
    if record:
        draft = recorded_draft(policy, model, record, sizes, survey)
    else:
        draft = template_draft(policy, sizes, survey, has_motion)
        if name := next((n for n in _DEPLOYMENT_FILES if (policy.parent / n).is_file()), None):
            draft.remarks.append(
                f"{name} lies beside the policy; init may read all keys from that."
            )
    draft.env["robot"] = {"scene": scene} | draft.env["robot"]
    return draft
