"""Reads the small text files of /proc and /sys."""

from pathlib import Path


def lines(path: Path) -> list[str]:
    """Empty where the kernel has no such file, or hides it."""
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def words(path: Path) -> list[str]:
    return " ".join(lines(path)).split()


def read_fields(path: Path) -> dict[str, str]:
    """Lines such as `Node 0 MemFree: 12 kB`, by the last word before the colon and the first after it."""
    halves = ((name.split(), value.split()) for name, _, value in (line.partition(":") for line in lines(path)))
    return {name[-1]: value[0] for name, value in halves if name and value}
