"""The planner's benchmarks: its own speed, its calibration, and its plans when they run."""
