"""The environment `script`: a robot whose simulation and policy run in a sim2sim script."""
