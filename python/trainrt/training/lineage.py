"""Identifies the run that wrote a checkpoint, so that a save replaces only that run's files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Lineage:
    """The identifier of a run, and those of the runs that it continues."""

    run_id: str = field(default_factory=lambda: os.urandom(8).hex())
    ancestor_ids: frozenset[str] = frozenset()

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        # Release 0.1.0 wrote no identifier, so such a file is identified by its checksum.
        run_id = metadata.get("run") or f"crc32-{metadata.get('crc32')}"
        return cls(str(run_id), frozenset(str(metadata.get("ancestors", "")).split()))

    def to_metadata(self) -> dict[str, str]:
        return {"run": self.run_id, "ancestors": " ".join(sorted(self.ancestor_ids))}

    @property
    def all_ids(self) -> frozenset[str]:
        return self.ancestor_ids | {self.run_id}

    def create_branch(self) -> Lineage:
        """A new run that continues this one. Two branches cannot replace each other's files."""
        return Lineage(ancestor_ids=self.all_ids)

    def merge_loaded(self, loaded: Lineage) -> Lineage:
        """The lineage of a trainer that has this one and loads a checkpoint with `loaded`."""
        if self.all_ids.isdisjoint(loaded.all_ids):
            return loaded.create_branch()
        return Lineage(self.run_id, self.ancestor_ids | loaded.all_ids)

    def resume_run(self, run_id: str) -> Lineage:
        """Resuming an unfinished `fit` continues its run, and creates no branch."""
        return Lineage(run_id, self.all_ids)
