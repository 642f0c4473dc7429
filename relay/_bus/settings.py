"""The process-wide recording settings. `relay.configure` changes them."""


class Settings:
    __slots__ = ("capture", "is_recording_test", "sample", "sigterm", "vectors")

    def __init__(self) -> None:
        self.capture = True
        self.sample = 1.0
        self.sigterm = True
        self.vectors = False
        #: True under ``--relay-record``, which needs every run and its vectors.
        self.is_recording_test = False

    def __reduce__(self) -> str:
        return "settings"  # cloudpickle copies the globals of a decorated function's wrapper.

    @property
    def sample_rate(self) -> float:
        return 1.0 if self.is_recording_test else self.sample

    @property
    def records_vectors(self) -> bool:
        return self.vectors or self.is_recording_test


settings = Settings()
