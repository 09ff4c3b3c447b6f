"""Runs generated source on the CPU, as host C++ over a lane simulator."""
