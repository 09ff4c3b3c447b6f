"""Hopper: TMA fills a ring of stages, and warpgroups multiply from it with wgmma."""
