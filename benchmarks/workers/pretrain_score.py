"""The validation score of either side's model."""

from pathlib import Path

from benchmarks.workers.protocol import Pretraining, read_request, write_reply
from tutelage import Model


def main() -> None:
    work = Pretraining(**read_request()["work"])
    assert work.result
    windows = {"window": work.seq_len, "stride": work.seq_len}
    report = Model(work.result, precision="fp32").benchmark("perplexity", Path(work.corpus, "valid.txt"), **windows)
    write_reply(**report.metrics)


if __name__ == "__main__":
    main()
