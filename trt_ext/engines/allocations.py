"""The allocations that a CUDA graph is tied to.

A kernel in a graph holds plain addresses. A copy or a fill also holds the driver's record of the memory there, which
dies with that memory. A host that empties torch's cache often gets the same address again, and a replay then fails
or ends the process.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ..errors import RunError
from ..runtime.gpu import driver

_COPY, _FILL, _CHILD = 1, 2, 4  # of CUgraphNodeType
_COPY_WORDS, _SOURCE, _TARGET = 25, 6, 17  # CUDA_MEMCPY3D in words of 8 bytes. A fill's parameters are fewer.
_BUFFER_ID = 7  # a CUpointer_attribute


def in_capture(stream: int) -> dict[int, int]:
    """For the graph that this stream is capturing: an address in each allocation, by the allocation's id."""
    status, graph = c_int(), c_void_p()
    _require(driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(status), None, byref(graph), None, None))
    found = {_id_at(address): address for address in _addresses(graph)} if graph else {}
    found.pop(0, None)
    return found


def now_at(allocations: Mapping[int, int]) -> dict[int, int]:
    """Those that have these addresses now."""
    return {_id_at(address): address for address in allocations.values()}


def _addresses(graph: c_void_p) -> Iterator[int]:
    cuda, count, kind, words = driver(), c_size_t(), c_int(), (c_uint64 * _COPY_WORDS)()
    _require(cuda.cuGraphGetNodes(graph, None, byref(count)))
    nodes = (c_void_p * count.value)()
    if nodes:
        _require(cuda.cuGraphGetNodes(graph, nodes, byref(count)))
    for node in map(c_void_p, nodes):
        _require(cuda.cuGraphNodeGetType(node, byref(kind)))
        if kind.value == _COPY:
            _require(cuda.cuGraphMemcpyNodeGetParams(node, words))
            yield from (words[_SOURCE], words[_TARGET])
        elif kind.value == _FILL:
            _require(cuda.cuGraphMemsetNodeGetParams(node, words))
            yield words[0]
        elif kind.value == _CHILD:
            _require(cuda.cuGraphChildGraphNodeGetGraph(node, byref(child := c_void_p())))
            yield from _addresses(child)


def _id_at(address: int) -> int:
    """No id is ever given twice. It is 0 where nothing is allocated, as for the memory that a graph itself takes."""
    found = c_uint64()
    return 0 if driver().cuPointerGetAttribute(byref(found), _BUFFER_ID, c_uint64(address)) else found.value


def _require(status: int) -> None:
    if status:
        raise RunError(f"CUDA cannot list a graph's work (error {status}). Restart, or update the driver.")
