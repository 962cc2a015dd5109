"""Every error that kvferry raises or reports."""


class KVFerryError(Exception):
    """The base of all kvferry errors."""


class UsageError(KVFerryError, ValueError):
    """The caller's own mistake, and also a `ValueError`. It is raised at the call, and nothing has changed."""


class BusyError(KVFerryError):
    """A rank has `max_transfers` transfers in flight, or is out of memory, threads or descriptors. Try again later."""


class BackendError(KVFerryError):
    """A backend is not available, or failed while it moved bytes."""


class PeerIncompatibleError(KVFerryError):
    """The two sides disagree. The message names the field and both values."""


class AuthenticationError(PeerIncompatibleError):
    """The two sides hold different keys."""


class PeerLostError(KVFerryError):
    """The peer is unreachable, or it closed, died, froze or restarted."""


class PeerCancelledError(KVFerryError):
    """Another rank cancelled or declined the transfer."""


class ProtocolError(KVFerryError):
    """The peer sent something malformed or out of range."""


class OfferTakenError(KVFerryError):
    """Another `receive` claimed this request first."""


class MissingDataError(KVFerryError):
    """The sender does not hold something that the receiver wants."""


class TransferTimeoutError(KVFerryError):
    """The transfer made no progress for `timeout_s`. The message says what it waited for."""


class ChecksumError(KVFerryError):
    """The bytes in the receiver's blocks differ from those in the sender's."""
