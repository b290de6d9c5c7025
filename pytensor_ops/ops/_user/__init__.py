"""What is behind `KernelOp`: its signature, its source, and compiling that for the CPU."""
