"""The workloads, engines and measurements behind compare.py."""
