"""Where the CPU's own steps are registered."""

from pytensor_ops.program._steps import lowering_for_a_device

lower = lowering_for_a_device()
