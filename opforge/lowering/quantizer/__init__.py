"""Stand-alone quantizers: plans, and the module that each renders to."""
