"""The agents that ship with policyfuzz."""

from pathlib import Path

FOLDER = Path(__file__).parent.parent / "training" / "agents"


def bundled_agents() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}
