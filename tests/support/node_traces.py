"""Synthetic GPU traces and node series with a known signal."""

import dataclasses

import numpy as np

from hpcpower.forecast.gpu.settings import GpuSettings
from hpcpower.forecast.load.cluster import CHANNELS, Cluster
from hpcpower.forecast.load.settings import LoadSettings

START_S = 1_780_000_200
SMALL_GPU = GpuSettings(
    members=("naive", "ridge", "analogue", "trees"),
    context=48,
    horizon=8,
    max_windows=1200,
    patch=4,
    units=(24, 16),
    width=16,
    layers=1,
    heads=2,
    epochs=30,
)
SMALL_LOAD = LoadSettings(horizon=4, max_windows=1500, context=24, recent=8, patch=2, width=16, heads=2, epochs=12)


def gpu_settings(**changes):
    return dataclasses.replace(SMALL_GPU, **changes)


def load_settings(**changes):
    return dataclasses.replace(SMALL_LOAD, **changes)


def epochs(steps, seed=0, high_w=300, noise_w=3):
    """(steps, 2): eight steps of training and four of validation, over and over."""
    random = np.random.default_rng(seed)
    busy = (np.arange(steps) + random.integers(12)) % 12 < 8
    power_w = np.where(busy, high_w, 120) + random.normal(0, noise_w, steps)
    return np.column_stack([power_w, np.where(busy, 90, 20) + random.normal(0, 1, steps)]).astype(np.float32)


def cluster_of(**channels):
    """Each channel is (nodes, steps); the others are absent."""
    nodes, steps = next(iter(channels.values())).shape
    values = np.full((nodes, steps, len(CHANNELS)), np.nan, np.float32)
    for name, each in channels.items():
        values[:, :, CHANNELS.index(name)] = each
    return Cluster([f"r{n // 2}n{n % 2}" for n in range(nodes)], START_S, 300, values)


def waves(nodes=8, steps=300, seed=0):
    random = np.random.default_rng(seed)
    phase = np.arange(steps) + random.integers(8, size=(nodes, 1))
    return 50 + 30 * np.sin(2 * np.pi * phase / 8) + random.normal(0, 1, (nodes, steps))


def walks(nodes=8, steps=300, seed=0):
    """Nothing beats persistence on these."""
    return 500 + np.random.default_rng(seed).normal(0, 3, (nodes, steps)).cumsum(axis=1)
