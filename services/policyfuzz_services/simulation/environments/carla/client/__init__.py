"""The programs of the child processes that hold CARLA's client. Nothing else imports `carla`."""
