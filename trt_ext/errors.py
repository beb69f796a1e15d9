"""Every failure that the package reports. A message names the cause and ends with the next step."""


class TrtExtError(Exception):
    """The base of all our exceptions."""


class ModelError(TrtExtError):
    """A model cannot be read, or is not a network that we can run."""


class ProfileError(TrtExtError):
    """A range of shapes is invalid, or a shape lies outside an engine's ranges."""


class UnavailableError(TrtExtError):
    """TensorRT, a GPU or an optional package is missing."""


class BuildError(TrtExtError):
    """An engine could not be built."""


class BuildCancelled(BuildError):
    """A build was stopped on request."""


class CacheError(TrtExtError):
    """The engine cache cannot be read or written, or lacks the engine asked for."""


class EngineError(TrtExtError):
    """An engine could not be loaded, given its tensors, or run."""


class MigrationError(TrtExtError):
    """The files of NVIDIA's extension cannot be read or deleted."""
