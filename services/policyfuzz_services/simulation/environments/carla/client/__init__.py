"""The process that holds CARLA's client. Nothing outside this package imports `carla` here."""
