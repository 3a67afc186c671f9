"""Times `all_reduce` in pieces against summing on one session, to choose the size that is split."""

import statistics
import time

import tensact as ta
from tensact import collectives

# Sessions, and MiB for each of them.
CASES = [(3, 4), (4, 0.25), (4, 1), (4, 4), (4, 16), (8, 4)]
WARM_UPS, ROUNDS = 2, 7


def timed(tensors: list[ta.Tensor], min_piece_bytes: int, placement: str) -> tuple[float, float]:
    """The seconds that pass, and the processor seconds of the busiest session."""
    clock = time.thread_time if placement == "thread" else time.process_time

    def used() -> list[float]:
        return [each.session.submit(lambda _: clock()).result() for each in tensors]

    collectives.MIN_PIECE_BYTES = collectives.MIN_PIECE_BYTES_IN_WORKERS = min_piece_bytes
    before, start = used(), time.perf_counter()
    for result in collectives.all_reduce(tensors):
        result.session.sync()
    elapsed = time.perf_counter() - start
    return elapsed, max(after - at for at, after in zip(before, used(), strict=True))


def main() -> None:
    print("| Placement | Sessions | MiB a piece | Time | Busiest session's processor time |")
    print("| --- | --- | --- | --- | --- |")
    for placement in ("thread", "process"):
        with ta.Runtime() as rt:
            sessions = [rt.spawn(placement=placement, threads=1).session() for _ in range(8)]
            for count, mebibytes in CASES:
                size = int(count * mebibytes * (1 << 18))
                tensors = [session.ones(size, "float32") for session in sessions[:count]]
                rounds = [
                    (*timed(tensors, 1, placement), *timed(tensors, 1 << 62, placement))
                    for _ in range(WARM_UPS + ROUNDS)
                ]
                medians = [statistics.median(each) for each in zip(*rounds[WARM_UPS:], strict=True)]
                ratios = f"{medians[0] / medians[2]:.2f}× | {medians[1] / medians[3]:.2f}×"
                print(f"| {placement} | {count} | {mebibytes} | {ratios} |")


if __name__ == "__main__":
    main()
