"""Writes the bundles of the built-in CARLA drivers, which hold nothing but these numbers."""

from policyfuzz_services.agent.bundle import Bundle, BundleDescription
from policyfuzz_services.runtime.files import BUNDLED_AGENTS_FOLDER
from policyfuzz_services.simulation.environments.carla.driving import Driver

DRIVERS = {
    "carla-bold": Driver(cruise=12, cornering=6, braking=7, gap=6, berth=1.5, foresight=0),
    "carla-cautious": Driver(cruise=10, cornering=4, braking=4, gap=8, berth=2.4, foresight=1.5),
}

for name, driver in DRIVERS.items():
    reason = "a rule-based driver takes no noise"
    description = BundleDescription(algorithm="Rules", driver=driver, deterministic_because=reason)
    (BUNDLED_AGENTS_FOLDER / f"{name}.safetensors").write_bytes(Bundle(description).to_bytes())
