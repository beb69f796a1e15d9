"""Every failure that the package reports. A message names the cause and ends with the next step."""

import traceback


class TrtExtError(Exception):
    """The base of all our exceptions."""


class ModelError(TrtExtError):
    """A model cannot be read, or is not a network that we can run."""


class ProfileError(TrtExtError):
    """A range of shapes is invalid, or a shape lies outside an engine's ranges."""


class SettingError(TrtExtError):
    """A setting or an option has a value that makes no sense."""


class UnavailableError(TrtExtError):
    """TensorRT, a GPU or an optional package is missing."""


class BuildError(TrtExtError):
    """An engine could not be built."""


class BuildCancelled(BuildError):
    """A build was stopped on request."""


class ReadError(BuildError, ModelError):
    """An ONNX file, or a file that it needs, is missing or is something else."""


class ParseError(BuildError):
    """A node of an ONNX model is wrong, or has an operator that the runner lacks."""


class SaveError(BuildError):
    """An engine, or a run's result, could not be written."""


class CacheError(TrtExtError):
    """The engine cache cannot be read or written, or lacks the engine asked for."""


class EngineError(TrtExtError):
    """An engine could not be loaded, given its tensors, or run."""


class LoadError(EngineError):
    """An engine's file is missing or damaged, or does not suit this machine."""


class DamagedError(LoadError):
    """An engine's file is not as it was written."""


class NewerError(LoadError):
    """An engine was written by a newer release."""


class BindError(EngineError):
    """A tensor is missing, unknown, or not as the engine takes it."""


class RunError(EngineError):
    """An engine failed as it ran."""


class MigrationError(TrtExtError):
    """The files of NVIDIA's extension cannot be read or deleted."""


def drop_frames(cause: BaseException) -> None:
    """Internal, for a context manager that raises one of ours from `cause`. Its frames hold VRAM that whoever handles
    the error needs, and from Python 3.12 on contextlib ties them and their callers' into a reference cycle.
    """
    traceback.clear_frames(cause.__traceback__)
    cause.__traceback__ = None
