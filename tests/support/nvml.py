"""GPUs for the real pynvml: a stand-in library, and cards that a test changes while a collector reads them."""

import ctypes
import mmap
import subprocess
import uuid
from pathlib import Path

_COUNTS = (
    *("power_mw", "util_pct", "limit_mw", "min_limit_mw", "max_limit_mw", "minor", "slices", "pid"),
    *("lost", "no_counter", "refuses_limits", "ignores_limits", "context"),
)


class Card(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_char * 48),
        ("name", ctypes.c_char * 48),
        ("energy_mj", ctypes.c_uint64),
        ("throttle_reasons", ctypes.c_uint64),
        *((name, ctypes.c_uint32) for name in _COUNTS),
    )


def build_library(folder):
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    return library


class FakeGpus:
    """Each draws 60 W, with a limit of 400 W in a range of 100 to 500 W. Start the collector with `env`."""

    def __init__(self, folder, library, count):
        state = folder / "nvml.state"
        state.write_bytes(bytes(ctypes.sizeof(Card * 16)))
        with state.open("r+b") as file:
            self.cards = (Card * count).from_buffer(mmap.mmap(file.fileno(), 0))
        self.env = {"FAKE_NVML_STATE": str(state), "LD_LIBRARY_PATH": str(library.parent)}
        self.uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(n))}" for n in range(count)]
        for n, name in enumerate(self.uuids):
            self.cards[n] = Card(name.encode(), b"NVIDIA H100", 10**9, 0, 60_000, 0, 400_000, 100_000, 500_000, n)

    def advance(self, seconds):
        for card in self.cards:
            card.energy_mj += round(card.power_mw * seconds)

    def limits_w(self):
        return [card.limit_mw / 1000 for card in self.cards]
