"""MUNGE credentials, through the libmunge that every Slurm node has.

A caller sends `encode(payload_for(...))` under METADATA_KEY, afresh for each call. The server decodes it and compares
the payload with the one it expects, so that a credential made for Slurm, or for another node, is of no use.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

METADATA_KEY = "hpcpower-munge"

# munged accepts a credential for its lifetime on either side of its making, so this is also how far two clocks may
# differ. MUNGE's default of 300 s would shut out a node that is five minutes off.
TTL_S = 600

_OPTION_TTL = 4
_OPTION_SOCKET = 8


class MungeError(Exception):
    pass


class MungeUnavailableError(MungeError):
    """libmunge or munged is missing here, which says nothing about the credential."""


class InvalidCredentialError(MungeError):
    """Damaged, or made with another key."""


class ExpiredCredentialError(MungeError):
    """Too old, or from the future: the two clocks differ."""


class ReplayedCredentialError(MungeError):
    """This host has decoded it before."""


# By munge_err_t. The other codes all describe a bad credential.
_ERRORS: dict[int, type[MungeError]] = {
    **dict.fromkeys((1, 5, 6, 7), MungeUnavailableError),
    **dict.fromkeys((15, 16), ExpiredCredentialError),
    17: ReplayedCredentialError,
}


class Identity(NamedTuple):
    uid: int
    gid: int
    payload: bytes


def payload_for(service: str, node: str = "") -> bytes:
    """Collectors use payload_for("Telemetry", node)."""
    return f"hpcpower.v1.{service} {node}".encode()


def encode(payload: bytes, socket: str | None = None, ttl_s: int = TTL_S) -> str:
    credential = ctypes.c_char_p()
    with _context(socket) as context:
        _check(_library().munge_ctx_set(context, _OPTION_TTL, ttl_s), context)
        try:
            _check(_library().munge_encode(ctypes.byref(credential), context, payload, len(payload)), context)
            return (credential.value or b"").decode()
        finally:
            _library().free(credential)


def decode(credential: str, socket: str | None = None) -> Identity:
    data, length, uid, gid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_uint()
    with _context(socket) as context:
        try:
            results = map(ctypes.byref, (data, length, uid, gid))
            _check(_library().munge_decode(credential.encode(), context, *results), context)
            return Identity(uid.value, gid.value, ctypes.string_at(data, length.value))
        finally:
            # An expired or replayed credential comes with its payload too.
            _library().free(data)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError as error:
        raise MungeUnavailableError(f"cannot load MUNGE ({error}); install it, or use client certificates") from error
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_ctx_strerror.restype = ctypes.c_char_p
    library.munge_strerror.restype = ctypes.c_char_p
    return library


@contextmanager
def _context(socket: str | None) -> Iterator[ctypes.c_void_p]:
    """One for each call, since threads cannot share a context."""
    context = ctypes.c_void_p(_library().munge_ctx_create())
    try:
        if socket:
            _check(_library().munge_ctx_set(context, _OPTION_SOCKET, socket.encode()), context)
        yield context
    finally:
        _library().munge_ctx_destroy(context)


def _check(code: int, context: ctypes.c_void_p) -> None:
    if code:
        reason = _library().munge_ctx_strerror(context) or _library().munge_strerror(code)
        raise _ERRORS.get(code, InvalidCredentialError)(f"MUNGE: {reason.decode(errors='replace')}")
