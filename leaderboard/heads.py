"""An entry's first examples, on which a costly protocol may confirm it and a smaller board may rank it."""

from harness.record import Record
from harness.statistics import interval

# Entries on more examples than this also stand on the board of their first so many.
SHORT_BOARD = 1000


def head_of(record: Record, n: int, data_sha256: str) -> Record:
    """The outcomes of the first `n` examples, with the figures that follow from them."""
    if record.n <= n:
        return record
    robust, certified = int(record.robust[:n].sum()), record.certified and record.certified[:n]
    return record.model_copy(
        update={
            "n": n,
            "data": record.data.model_copy(update={"sha256": data_sha256}),
            "clean_accuracy": int(record.clean_correct[:n].sum()) / n,
            "robust_accuracy": robust / n,
            "robust_interval": interval(robust, n),
            "certified_accuracy": sum(certified) / n if certified else None,
            "labels": record.labels[:n],
            "predictions": record.predictions[:n],
            "broken_by": record.broken_by[:n],
            "certified": certified,
        }
    )
