"""Conversion between a `Memory` and the contents of a saved file."""

import dataclasses
from typing import Any

import numpy as np

from ctrnn.files.networks import pack_network, unpack_network
from ctrnn.memory import Memory, MemoryTraining
from ctrnn.memory.corruption import CUSTOM_CORRUPTION, Corruption, validate_corruptions
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.settings import StoreSettings


def pack_memory(memory: Memory) -> dict[str, Any]:
    """Return the network, patterns and settings. A custom corruption function is saved as a marker only."""
    settings = memory.settings
    corruptions = [
        CUSTOM_CORRUPTION
        if corruption.kind == CUSTOM_CORRUPTION
        else f"{corruption.kind}:{corruption.amount!r}"
        for corruption in settings.damages
    ]
    return {
        "network": pack_network(memory.network),
        "patterns": memory.patterns,
        "targets": memory.targets,
        "names": memory.dataset.names,
        "columns": memory.dataset.columns,
        "settings": vars(settings) | {"damages": corruptions},
        "stored": memory.stored,
        "training": memory.training and dataclasses.asdict(memory.training),
    }


def unpack_memory(saved: dict[str, Any]) -> Memory:
    """Invert `pack_memory`, with the validation that `store` performs."""
    net = unpack_network(saved["network"])
    dataset = PatternDataset.from_patterns(
        saved["patterns"], saved["targets"], saved["names"], saved["columns"]
    )
    corruptions = [
        Corruption(CUSTOM_CORRUPTION, 1.0) if text == CUSTOM_CORRUPTION else validate_corruptions(text)[0]
        for text in saved["settings"]["damages"]
    ]
    settings = StoreSettings(**saved["settings"] | {"damages": tuple(corruptions)})
    stored = np.asarray(saved["stored"], bool)
    output_coding = dataset.target_coding
    output_size = output_coding.width + (output_coding.kind == "grey" and net.readout is not None)
    expected_sizes = dataset.cue_coding.build_inputs(dataset.cues[:1]).shape[1], output_size
    if (net.input_size, net.output_size) != expected_sizes or stored.shape != dataset.pattern_indices.shape:
        raise ValueError("the network's input and output sizes do not match the patterns")
    return Memory(net, dataset, settings, stored, saved["training"] and MemoryTraining(**saved["training"]))
