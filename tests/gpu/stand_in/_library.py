"""The functions of controls.cc, in the library that has been preloaded."""

import ctypes
import functools
from ctypes import c_bool, c_double, c_int, c_int64, c_size_t, c_void_p

Callback = ctypes.CFUNCTYPE(None, c_int64)

_SIGNATURES = {
    "StandInClaimIdle": (c_bool, c_void_p),
    "StandInLaunch": (None, c_void_p, Callback, c_int64),
    "StandInEndPython": (None,),
    "StandInDelay": (None, c_void_p, c_double),
    "StandInHold": (c_void_p, c_void_p),
    "StandInRelease": (None, c_void_p),
    "StandInSetLatency": (None, c_int, c_double),
    "StandInRead": (c_size_t, c_void_p, c_void_p, c_size_t),
    "StandInReset": (None,),
}


@functools.cache
def library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(process, name)
        function.restype, function.argtypes = result, arguments
    return process
