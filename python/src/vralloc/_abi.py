"""The structs, constants and functions of vralloc.h that the package uses."""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

GPU, CUDA, HIP, HOST, PINNED = range(5)
CURRENT = -1
SIZE_MAX = c_size_t(-1).value
NO_STREAM = SIZE_MAX
RESET_PEAKS, RESET_TOTALS = 1, 2
SLEEP_DISCARD = 1
PARK_IN_TURN = PARKED_UNCHANGED = 1
RANGE_FREE = 3
TRIM_WAIT = 1


class Growable(ctypes.Structure):
    """A struct that begins with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class Device(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


class Block(ctypes.Structure):
    _fields_ = (("ptr", c_void_p), ("size", c_size_t), ("device", Device))


class Request(Growable):
    _fields_ = (("struct_size", c_size_t), ("pool", c_uint64), ("alignment", c_size_t), ("flags", c_uint32))


class Range(Growable):
    _fields_ = (
        ("struct_size", c_size_t),
        ("ptr", c_void_p),
        ("size", c_size_t),
        ("requested_size", c_size_t),
        ("state", c_int32),
        ("device", Device),
        ("pool", c_uint64),
        ("stream", c_void_p),
        ("tag", c_char_p),
        ("segment", c_void_p),
        ("segment_size", c_size_t),
        ("small_pool", c_bool),
        ("on_pages", c_bool),
    )


class DeviceInfo(Growable):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", Device),
        ("name", c_char * 256),
        ("total_bytes", c_uint64),
        ("capability_major", c_uint32),
        ("capability_minor", c_uint32),
        ("multiprocessors", c_uint32),
        ("driver_version", c_uint32),
        ("has_virtual_memory", c_bool),
    )


class Option(Growable):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("help", c_char_p),
        ("value", c_char * 256),
        ("origin", c_char_p),
    )


class Stats(Growable):
    """The counters are read by name, so they need only room here."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("initialized", c_bool),
        ("_counters", c_uint64 * 118),
        ("limit_bytes", c_uint64),
        ("_host_figures", c_uint64 * 4),
        ("asleep", c_bool),
        ("_parked_figures", c_uint64 * 3),
    )


class Share(Growable):
    _fields_ = (("struct_size", c_size_t), ("opaque", c_uint8 * 184))


class Holder(ctypes.Structure):
    _fields_ = (("tag", c_char_p), ("blocks", c_size_t), ("bytes", c_size_t), ("largest_bytes", c_size_t))


HolderVisitor = ctypes.CFUNCTYPE(None, POINTER(Holder), c_void_p)
RangeVisitor = ctypes.CFUNCTYPE(None, POINTER(Range), c_void_p)

# The arguments of the functions that return a status.
FALLIBLE: dict[str, tuple[Any, ...]] = {
    "allocate": (Device, c_size_t, c_void_p, POINTER(Block)),
    "allocate_with": (Device, c_size_t, c_void_p, POINTER(Request), POINTER(Block)),
    "free": (c_void_p,),
    "free_cached": (c_void_p,),
    "free_on": (c_void_p, c_void_p),
    "trim": (Device, c_size_t),
    "trim_with": (Device, c_uint64, c_size_t, c_uint32),
    "pointer_query": (c_void_p, POINTER(Range)),
    "ranges_visit": (Device, RangeVisitor, c_void_p),
    "device_count": (c_int32, POINTER(c_int32)),
    "device_parse": (c_char_p, POINTER(Device)),
    "device_info_get": (Device, POINTER(DeviceInfo)),
    "device_memory_get": (Device, POINTER(c_size_t), POINTER(c_size_t)),
    "peer_matrix_get": (POINTER(c_bool), c_size_t, POINTER(c_int32)),
    "peer_enable": (Device, Device),
    "configure": (c_char_p,),
    "option_get": (c_size_t, POINTER(Option)),
    "limit_set": (Device, c_size_t),
    "limit_set_fraction": (Device, c_double),
    "stats_get": (Device, POINTER(Stats)),
    "stats_reset": (Device, c_uint32),
    "stat_read": (POINTER(Stats), c_char_p, POINTER(c_uint64)),
    "tag_set": (c_char_p, POINTER(c_char_p)),
    "holders_visit": (Device, HolderVisitor, c_void_p),
    "snapshot_write": (c_char_p,),
    "pool_create": (Device, c_char_p, c_uint32, POINTER(c_uint64)),
    "pool_retain": (c_uint64,),
    "pool_release": (c_uint64,),
    "pool_trim": (c_uint64, c_size_t),
    "pool_stats_get": (c_uint64, POINTER(Stats)),
    "pool_route_thread": (c_uint64, POINTER(c_uint64)),
    "pool_sleep": (c_uint64, c_uint32),
    "pool_wake": (c_uint64,),
    "pool_default": (Device, POINTER(c_uint64)),
    "hooks_get": (Device, POINTER(c_void_p), POINTER(c_void_p)),
    "park": (c_void_p, c_void_p, c_uint32, POINTER(c_uint64)),
    "parked_borrow": (c_uint64, c_void_p, POINTER(Block)),
    "parked_return": (c_uint64, c_void_p, c_uint32),
    "parked_free": (c_uint64,),
    "share_export": (c_void_p, POINTER(Share)),
    "share_open": (Device, POINTER(Share), POINTER(Block)),
    "share_close": (c_void_p,),
}

# The result and the arguments of the others.
INFALLIBLE: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "version": (c_char_p, ()),
    "last_error": (c_char_p, ()),
    "option_count": (c_size_t, ()),
    "stat_name": (c_char_p, (c_size_t,)),
}
