"""Robots in MuJoCo: a scene, a batched physics back end, and a task made of registered terms."""
