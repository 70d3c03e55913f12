"""Ops on channels-last values [N, ..., C]: convolutions, and what lies between them."""
