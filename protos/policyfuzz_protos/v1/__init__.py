"""Package policyfuzz.v1. `make protos` generates the Python files from the .proto files."""
