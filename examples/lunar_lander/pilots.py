"""Two rule-based pilots, so that the example needs no trained model."""

IDLE, TURN_LEFT, MAIN_ENGINE, TURN_RIGHT = range(4)


def hasty(observation):
    return _fly(observation, descent=0.9, damping=0.6)


def careful(observation):
    return _fly(observation, descent=0.4, damping=1.0)


def _fly(observation, descent, damping):
    x, height, speed_x, speed_y, angle, spin, *feet = observation
    if any(feet):
        return MAIN_ENGINE if speed_y < -0.15 else IDLE
    # Leaning is the only way to move sideways.
    wanted_angle = max(-0.35, min(0.35, 0.5 * x + 1.1 * speed_x))
    wanted_speed_y = -0.08 - descent * max(0.0, height - 0.5 * abs(x))
    turn, lift = wanted_angle - angle - 2 * damping * spin, wanted_speed_y - speed_y
    if lift > max(0.0, 0.7 * abs(turn)):
        return MAIN_ENGINE
    if abs(turn) < 0.08:
        return IDLE
    return TURN_LEFT if turn > 0 else TURN_RIGHT
