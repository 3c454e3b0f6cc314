"""A USB gamepad that a thread reads through hidapi, for playground_style.py."""

import threading
import time

import hid
import numpy as np


class Gamepad:
    def __init__(self, limits):
        self._limits = limits
        self.vx = self.vy = self.wz = 0.0
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        device = hid.device()
        try:
            device.open(0x046D, 0xC219)
        except OSError as error:
            print(f"No gamepad: {error}")
            return
        device.set_nonblocking(True)
        while True:
            if report := device.read(64):
                sticks = 1 - np.array([report[2], report[1], report[3]]) / 128
                self.vx, self.vy, self.wz = sticks * self._limits
            time.sleep(0.005)

    def get_command(self):
        return np.array([self.vx, self.vy, self.wz])
