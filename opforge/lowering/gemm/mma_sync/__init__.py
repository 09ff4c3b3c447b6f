"""Other NVIDIA chips, and the emulator: cp.async fills the stages, and warps use mma.sync."""
