"""A read-only array is refused as any call's output, and is not written to as any call's input."""

import ctypes
import mmap
import unittest
from types import SimpleNamespace

import collrs
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pyarrow
from numpy.testing import assert_array_equal

comm = collrs.world()
RANK, SIZE = comm.rank, comm.size


def protected(values: np.ndarray) -> np.ndarray:
    """A copy in pages that the kernel lets nobody write."""
    pages = mmap.mmap(-1, values.nbytes)
    pages[:] = values.tobytes()
    view = np.frombuffer(memoryview(pages).toreadonly(), values.dtype)
    start = ctypes.c_void_p(view.ctypes.data)
    assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(len(pages)), mmap.PROT_READ) == 0
    return view


def offering(array: object, *names: str) -> object:
    """An object with only these protocols of `array`."""
    return SimpleNamespace(owner=array, **{name: getattr(array, name) for name in names})


def by_dlpack(array: object) -> object:
    return offering(array, "__dlpack__", "__dlpack_device__")


def by_interface(array: np.ndarray) -> object:
    return offering(array, "__array_interface__")


def as_an_image(array: np.ndarray) -> object:
    """Pillow's way: the interface holds a copy, as bytes."""
    return SimpleNamespace(__array_interface__=array.__array_interface__ | {"data": bytes(array)})


def with_no_flag(array: np.ndarray, *names: str) -> object:
    """An exporter that answers a request for DLPack 1 in the older form."""
    offer = offering(array, "__dlpack_device__", *names)
    offer.__dlpack__ = lambda **options: array.__dlpack__()
    return offer


def contradictory(array: np.ndarray) -> object:
    """DLPack says that it is writable, and its other protocol that it is not."""
    offer = by_dlpack(array)
    offer.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, True)}
    return offer


# Each makes a read-only array of the elements of a float32 one.
KINDS = {
    "NumPy": protected,
    "strided": lambda values: protected(values.repeat(2))[::2],
    "buffer": lambda values: memoryview(protected(values)),
    "DLPack": lambda values: by_dlpack(protected(values)),
    "array interface": lambda values: by_interface(protected(values)),
    "array interface with bytes": as_an_image,
    "contradictory": contradictory,
    "Arrow": pyarrow.array,
    "JAX": jnp.array,
    "JAX by DLPack alone": lambda values: by_dlpack(jnp.array(values)),
}


def writers(out: object, whole: np.ndarray) -> list:
    """Every call that writes `out` on this rank. `whole` has its size and type."""
    part, many = whole[: len(whole) // SIZE], np.tile(whole, SIZE)
    parts, wholes, other = [len(part)] * SIZE, [len(whole)] * SIZE, (RANK + 1) % SIZE
    return [
        lambda calls: calls.all_reduce(out),
        lambda calls: calls.all_reduce(out, out),
        lambda calls: calls.all_reduce(whole, out),
        lambda calls: calls.broadcast(out, other),
        lambda calls: calls.reduce(out, root=RANK),
        lambda calls: calls.reduce(whole, out, RANK),
        lambda calls: calls.all_gather(part, out),
        lambda calls: calls.reduce_scatter(many, out),
        lambda calls: calls.all_to_all(out),
        lambda calls: calls.all_to_all(whole, out),
        lambda calls: calls.gather(part, out, RANK),
        lambda calls: calls.scatter(many, out, RANK),
        lambda calls: calls.scatter(None, out, other),
        lambda calls: calls.recv(out, other),
        lambda calls: calls.all_gather_v(part, out, parts),
        lambda calls: calls.reduce_scatter_v(many, out, wholes),
        lambda calls: calls.gather_v(part, out, parts, root=RANK),
        lambda calls: calls.scatter_v(many, out, wholes, root=RANK),
        lambda calls: calls.scatter_v(None, out, None, root=other),
        lambda calls: calls.all_to_all_v(whole, out, parts, parts),
    ]


class ReadOnly(unittest.TestCase):
    def refused(self, out: object, like: np.ndarray) -> None:
        for write in writers(out, like):
            for calls in (comm, comm.start, comm.group()):
                with self.assertRaisesRegex(collrs.ArgumentError, "read-only"):
                    write(calls)

    def test_no_call_takes_one_as_its_output(self) -> None:
        ones = np.ones(2 * SIZE, np.float32)
        for name, make in {**KINDS, "no flag": with_no_flag}.items():
            with self.subTest(name):
                self.refused(make(ones.copy()), ones)
        narrow = ones.astype(ml_dtypes.bfloat16)
        self.refused(protected(narrow), narrow)
        self.refused(jnp.array(narrow), narrow)
        self.refused(bytes(len(ones)), ones.astype(np.uint8))

    def test_nor_one_in_device_memory(self) -> None:
        ones = np.ones(2 * SIZE, np.float32)
        interface = ones.__array_interface__ | {"data": (ones.ctypes.data, True)}
        both = with_no_flag(ones)
        both.__dlpack_device__, both.__cuda_array_interface__ = lambda: (2, 0), interface
        self.refused(both, ones)
        self.refused(offering(both, "__cuda_array_interface__"), ones)

    def test_every_call_takes_one_as_its_input(self) -> None:
        for name, make in KINDS.items():
            for width in (2, 100_000) if name == "NumPy" else (2,):
                with self.subTest(name, width=width):
                    table = np.arange(SIZE * SIZE * width, dtype=np.float32).reshape(SIZE, -1)
                    self.inputs(make(table[RANK].copy()), table, width)

    def inputs(self, mine: object, table: np.ndarray, width: int) -> None:
        blocks, counts = table.reshape(SIZE, SIZE, width), [width] * SIZE
        row, part, everything = table[0].copy(), blocks[0, 0].copy(), table.copy()
        for call, out, wanted in [
            (comm.all_reduce, row, table.sum(0)),
            (comm.all_gather, everything, table),
            (comm.reduce_scatter, part, blocks.sum(0)[RANK]),
            (lambda *pair: comm.reduce_scatter_v(*pair, counts), part, blocks.sum(0)[RANK]),
            (comm.all_to_all, row, blocks[:, RANK].ravel()),
            (lambda *pair: comm.all_to_all_v(*pair, counts, counts), row, blocks[:, RANK].ravel()),
            (comm.scatter, part, blocks[0, RANK]),
            (comm.reduce, row, table.sum(0) if RANK == 0 else -1),
            (comm.gather, everything, table if RANK == 0 else -1),
            (lambda own, out: comm.broadcast(out if RANK else own), row, table[0] if RANK else -1),
        ]:
            out.fill(-1)
            call(mine, out)
            assert_array_equal(out, wanted)
        with comm.group() as group:
            group.send(mine, (RANK + 1) % SIZE)
            group.recv(row, (RANK - 1) % SIZE)
        assert_array_equal(row, table[RANK - 1])
        self.assertEqual(b"".join(comm.all_gather_bytes(mine)), table.tobytes())

    def test_one_protocol_that_allows_writing_is_enough(self) -> None:
        for offer in (by_interface, lambda array: with_no_flag(array, "__array_interface__")):
            values = np.ones(6)
            comm.all_reduce(offer(values[::2]))
            assert_array_equal(values, [SIZE, 1] * 3)
