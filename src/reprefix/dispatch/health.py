"""Which replicas take requests. No I/O.

Invariant: at least one replica is admitted, so a fleet-wide blip never leaves requests with nowhere to go.
"""

from collections.abc import Iterable
from dataclasses import dataclass

STRIKES = 3  # failed requests in a row, or failed probes, that eject a replica
RECOVERIES = 2  # good probes in a row that readmit it


@dataclass(slots=True)
class _Record:
    admitted: bool = True
    failed_requests: int = 0
    failed_probes: int = 0
    good_probes: int = 0  # since it was last ejected


class Health:
    def __init__(self, replicas: Iterable[str]) -> None:
        self._records = {name: _Record() for name in replicas}

    @property
    def admitted(self) -> list[str]:
        return [name for name, record in self._records.items() if record.admitted]

    def answered(self, name: str, *, well: bool) -> None:
        record = self._records[name]
        record.failed_requests = 0 if well else record.failed_requests + 1
        if record.failed_requests >= STRIKES:
            self.eject(name)

    def probed(self, name: str, *, well: bool) -> bool:
        """Returns whether this readmits the replica."""
        record = self._records[name]
        record.failed_probes = 0 if well else record.failed_probes + 1
        record.good_probes = record.good_probes + 1 if well else 0
        if record.failed_probes >= STRIKES:
            self.eject(name)
        if readmitted := not record.admitted and record.good_probes >= RECOVERIES:
            self._records[name] = _Record()
        return readmitted

    def eject(self, name: str) -> None:
        if self.admitted != [name]:
            self._records[name].admitted, self._records[name].good_probes = False, 0
