"""What runs in the processes that hold CARLA's client. Nothing else imports `carla`."""
