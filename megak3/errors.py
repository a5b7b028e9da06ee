"""Errors that a user can act on. The command line prints them without a traceback."""

__all__ = ["CheckpointError", "ConfigError", "DataError", "Megak3Error", "TrainingError"]


class Megak3Error(Exception):
    """The message names the field or file at fault, and a way out."""


class ConfigError(Megak3Error, ValueError):
    """A setting, or a combination of settings, that cannot work."""


class DataError(Megak3Error, ValueError):
    """An input text, image or token file that cannot be used."""


class CheckpointError(Megak3Error):
    """A checkpoint or Hugging Face directory that cannot be read or written."""


class TrainingError(Megak3Error):
    """A run that cannot usefully go on."""
