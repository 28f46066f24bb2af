"""The table of exports, in the order in which to send them."""

from collections.abc import Mapping

from composer.patches import Patch, with_needs
from exporter.sizes import Size


# The words with which a patch's `odds` may begin.
ODDS = ("Good", "Fair", "Unknown", "Low")


def odds(patch: Patch) -> int:
    return next((rank for rank, word in enumerate(ODDS) if patch.odds.startswith(word)), ODDS.index("Unknown"))


def table(results: Mapping[str, tuple[Size | None, list[str]]], patches: Mapping[str, Patch]) -> str:
    """
    A branch has the odds of its least likely commit. At equal odds, fewer commits come first, then those that answer
    a public thread, then fewer lines. No patch comes before one that it needs.
    """
    rows = []
    for name, (size, faults) in results.items():
        patch, chain = patches[name], with_needs([name], patches)
        rank = max(map(odds, chain))
        figures = [size.commits, size.files, size.lines, size.own_lines] if size else [""] * 4
        kind = f"{patch.kind}, {patch.series} series" if patch.series else patch.kind
        cells = [f"`{name}`", kind, ODDS[rank], *figures, "FAIL" if faults else "pass"]
        rows.append(((rank, len(chain), not patch.threads, size.lines if size else 0, name), cells))
    head = ["Export", "Kind", "Odds", "Commits", "Files", "Lines", "In its last commit", "Checks"]
    lines = [head, ["---"] * len(head), *(cells for _, cells in sorted(rows))]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
