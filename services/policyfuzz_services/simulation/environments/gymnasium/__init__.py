"""Any Gymnasium environment, with the inputs and the crash rule that a spec declares."""
