"""The tuner: times the schedules that a spec allows, and records the best for each shape."""
