"""The parts of report.py: `runs` and `comparability` feed `table` (with `significance` and `formats`) and `curves`."""
