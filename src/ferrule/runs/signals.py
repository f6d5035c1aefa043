"""Ways for a run to stop early. None is an `Exception`, so `except Exception` lets them pass."""


class Stop(BaseException):
    """This attempt is over, for a reason that is not the handler's."""


class Pause(Stop):
    """The handler needs an answer. It runs again from its top once there is one."""


class Detach(Stop):
    """The call goes on as a task."""


class HandOver(Stop):
    """Another worker goes on with this run."""


class Interrupted(Stop):
    """The run cannot go on here and now. The client gets `error`, and may try again."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Crash(Stop):
    """Stands in for the death of the process, in tests: nothing more is written or released."""
