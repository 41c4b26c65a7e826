"""The operations, patterns and sizes that the suites time."""

KIB, MIB = 1 << 10, 1 << 20

GRID_OPERATIONS = [
    "allreduce",
    "allreduce-inplace",
    "broadcast",
    "allgather",
    "reducescatter",
    "alltoall",
]
ALL_OPERATIONS = [*GRID_OPERATIONS, "reduce", "gather", "scatter", "allpairs"]
NARROW_OPERATIONS = ["allreduce-f16", "allreduce-bf16"]
GRID_SIZES = [32, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]
LINK_SIZES = [64, KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]

# The patterns of `collrs timer`, each with its sizes, in the groups that are scored apart.
PATTERNS = {
    "basic": {
        "first-allreduces": [KIB],
        "first-exchanges": [8 * KIB],
        "exchange": [8, 8 * KIB, 176 * KIB],
        "ping-pong": [8, KIB, 8 * KIB, 176 * KIB, 3900 * KIB],
        "late": [8 * KIB],
        "changing": [4000],
    },
    "split": {"split": [8]},
    "further": {
        "cg": [2 * KIB, 50 * KIB],
        "cg-pipelined": [8 * KIB],
        "gmres": [64 * KIB],
        "halo-1d": [800, 64 * KIB],
        "halo-2d": [4 * KIB],
        "halo-3d": [8 * KIB, 128 * KIB],
        "multigrid": [32 * KIB],
        "transpose": [64 * KIB, 2 * MIB],
        "panels": [512 * KIB],
        "particles": [96 * KIB],
        "first-steps": [512 * KIB],
        "buckets": [MIB, 6 * MIB],
        "overlap": [MIB],
        "tensors": [MIB],
        "coalesced": [KIB],
        "fsdp": [128 * KIB, 3 * MIB],
        "uneven-shards": [6 * KIB, 600 * KIB],
        "decode": [8 * KIB],
        "batching": [4 * KIB],
        "moe": [16 * KIB, MIB],
        "kv-pages": [32 * KIB],
        "burst": [64, 4 * KIB],
        "burst-grouped": [512],
        "moving": [1000, 100 * KIB],
        "fresh": [MIB],
        "any-size": [MIB],
        "alternating": [256, 48 * KIB],
        "communicators": [512],
        "cold": [64, 32 * KIB],
        "jitter": [KIB],
    },
}
PATTERN_SIZES = {name: sizes for group in PATTERNS.values() for name, sizes in group.items()}
