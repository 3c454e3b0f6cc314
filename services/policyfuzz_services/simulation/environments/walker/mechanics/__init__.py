"""Rigid-body physics for the walker's one mechanism: five bodies, four motor joints, fixed ground.

The walker amplifies the last bit, so every expression has the float32 operations, in their order,
that Box2D 2.3 has under Gymnasium. Rearranging one changes the episodes; the tests compare them
with Box2D's. Terms that vanish because the ground neither moves nor yields are left out.

A step goes through `contacts` (with `collision`), `constraints` (with `joints` and
`contact_forces`) and `impacts` (with `time_of_impact` and `distance`).
"""
