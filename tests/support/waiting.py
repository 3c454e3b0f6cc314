import time

# Only so that a broken test ends; nothing should come near it.
_GIVE_UP_SECONDS = 300


def until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {condition}."
        time.sleep(0.05)
    return value
