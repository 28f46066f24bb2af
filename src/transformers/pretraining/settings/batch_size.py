"""What follows from the number of rows in a step."""

_LEAST_LANES = 32


def split_step(rows: int, devices: int, most: int) -> tuple[int, int]:
    """The largest batch of up to `most` rows on each of `devices`, and how many of them make a step of `rows`."""
    if rows % devices:
        nearest = " or ".join(str(devices * each) for each in (rows // devices, rows // devices + 1) if each)
        raise ValueError(
            f"--total_batch_size {rows} cannot be shared evenly by {devices} devices. Use a number of them that "
            f"divides it, or --total_batch_size {nearest}."
        )
    share = rows // devices
    size = next(size for size in range(min(most, share), 0, -1) if share % size == 0)
    return size, share // size


def lanes_for(rows: int) -> int:
    """
    A divisor of a step's `rows` that most numbers of processes will divide in turn. Each lane keeps a file open, so
    there are no more than a run is likely to have processes.
    """
    lanes = rows
    while lanes % 16 == 0 and lanes // 2 >= max(_LEAST_LANES, rows / 8):
        lanes //= 2
    return lanes
