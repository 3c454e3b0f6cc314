"""The keys that name a robot's scene."""

from policyfuzz_services.domain.model import Model, Seconds, omitted_unless_set

HASH_PATTERN = "^[0-9a-f]{64}$"


class SceneSpec(Model):
    """A robot's scene."""

    scene: str | None = omitted_unless_set(None)
    """An MJCF file with a floor, and a robot with a free joint."""
    assets: str | None = omitted_unless_set(None)
    """A folder with the meshes and textures that are not where the scene says."""
    # The SHA-256 of the packed scene. Services read this, and never the path.
    stored_scene: str | None = omitted_unless_set(None, pattern=HASH_PATTERN)
    timestep: Seconds | None = omitted_unless_set(None)
    """The length of a physics step; by default the scene's."""
