"""The parts of tests/test_sequences.py."""
