"""The services behind policyfuzz. All of this package is internal."""

import os
import sys

# The libraries read these as they load, here and in every process that this one starts.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
if _loaded_earlier := sys.modules.get("onnxruntime"):
    _loaded_earlier.disable_telemetry_events()
