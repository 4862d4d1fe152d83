"""Faults that only some ranks of a job have."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.rules import data, labels, wiring
from cockpit.diagnosis.run import Run
from cockpit.log import Log
from cockpit.text import listed

_OF_THE_DATA = (
    *(data.input_scale, data.target_scale, data.unshuffled_data, data.repeated_batches),
    *(wiring.target_range, labels.labels_misaligned, labels.labels_ignored, labels.padding_in_loss),
)


def faults_in_the_data(log: Log) -> list[Finding]:
    """What the log of a single rank shows of its batches."""
    run = Run(log)
    with np.errstate(all="ignore"):
        return [finding for rule in _OF_THE_DATA if (finding := rule(run)) is not None]


def _on(ranks: Sequence[int], finding: Finding) -> Finding:
    place = f"On rank{'s' * (len(ranks) > 1)} {listed(map(str, ranks))}"
    evidence = finding.evidence | {"ranks": list(ranks)}
    return replace(finding, message=f"{place}: {finding.message}", evidence=evidence)


def with_their_ranks(run: Run, findings: list[Finding]) -> list[Finding]:
    """Rank 0's findings and those of the others. A fault of only some ranks names them."""
    by_code = {finding.code: finding for finding in findings}
    for _, seen in run.seen("faults_of_ranks")[-1:]:
        reports = defaultdict(list)
        for report in seen["findings"]:
            reports[report["code"]].append(report)
        for code, some in reports.items():
            ranks = [report["rank"] for report in some]
            if code not in by_code:
                # Rank 0's own log is here, and more recent than its report.
                some, ranks = [r for r in some if r["rank"]], [rank for rank in ranks if rank]
                by_code |= {code: _on(ranks, Finding.from_dict(some[0]))} if some else {}
            elif len(ranks := sorted({0, *ranks})) < seen["world_size"]:
                by_code[code] = _on(ranks, by_code[code])
    # Later on, the NaN has reached every rank's weights.
    sightings = [
        *run.seen("non_finite_ranks"),
        *((s, r.get("ranks")) for s, r in run.seen("non_finite")),
    ]
    guilty = next((ranks for step, ranks in sightings if ranks and step == run.first_nan), None)
    if guilty and "non_finite" in by_code:
        by_code["non_finite"] = _on(guilty, by_code["non_finite"])
    return list(by_code.values())
