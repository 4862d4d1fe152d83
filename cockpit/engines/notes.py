"""How an answer falls short of being exact."""

from typing import Any, NamedTuple

# What each method means. `make api` copies these into docs/log-format.md.
METHODS = {
    "estimate": "From random probes, a subsample, an iteration, Hessian products in half precision "
    "or by differences, or ranks whose weights differ",
    "coupled": "Samples interact, as under BatchNorm in training mode or a contrastive loss. A "
    "sample's gradient is then the batch size times the part that flows through its row",
    "ggn": "The generalised Gauss-Newton matrix stands in for the Hessian, and is not equal to it",
    "resampled": "From a second run of the forward pass, with other dropout masks than the step's",
    "partial": "Covers only a part: the first of several backward passes, the tracked part of an "
    "update, the distance since resuming, or some of the ranks",
    "guessed": "The axis of the samples could not be verified, as when the model treats all "
    "positions alike. `batch_axis` and `batch_size` say what was assumed",
}


class Note(NamedTuple):
    methods: frozenset[str] = frozenset()
    stderr: float | None = None
    # The axis of the input that was taken for the samples', and their number.
    guessed: tuple[int, int] | None = None
    # Where the true value lies. An end that is not known is infinite.
    interval: tuple[float, float] | None = None
    # What a sample is, where that is not a row of one batch, and how many there are.
    samples: tuple[str, int] | None = None

    @classmethod
    def of(cls, stderr: float | None = None, **methods: bool) -> "Note":
        return cls(frozenset(method for method, applies in methods.items() if applies), stderr)

    def __or__(self, other: "Note") -> "Note":
        stderr = self.stderr if other.stderr is None else other.stderr
        guessed, interval = self.guessed or other.guessed, other.interval or self.interval
        return Note(
            self.methods | other.methods, stderr, guessed, interval, self.samples or other.samples
        )

    def as_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"method": sorted(self.methods)} if self.methods else {}
        if self.guessed is not None:
            record |= dict(zip(("batch_axis", "batch_size"), self.guessed, strict=True))
        if self.samples is not None:
            record |= dict(zip(("sample", "batch_size"), self.samples, strict=True))
        if self.interval is not None:
            record["interval"] = list(self.interval)
        return record if self.stderr is None else {**record, "stderr": self.stderr}


class Answer(NamedTuple):
    value: Any
    note: Note = Note()
