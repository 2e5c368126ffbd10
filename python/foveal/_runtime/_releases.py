"""The upstream releases that the TensorRT adapters serve. docs/tensorrt.md has the same table, with the reasons."""

import re
import warnings

# The first and the last, each with all of its patches and release candidates.
RELEASES = {"Torch-TensorRT": ("2.11", "2.15"), "AutoDeploy": ("1.2", "1.2"), "VisualGen": ("1.3", "1.4")}


def major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_release(project: str, version: str, *, may_be_later: bool) -> None:
    """Refuses another release. With `may_be_later`, one that came after Foveal's list only gets a warning."""
    first, last = RELEASES[project]
    served = first if first == last else f"{first} to {last}"
    message = f"Foveal serves {project} {served}, and this is {version}"
    if major_minor(version) > major_minor(last) and may_be_later:
        warnings.warn(f"{message}, against which it has not been checked", stacklevel=3)
    elif not major_minor(first) <= major_minor(version) <= major_minor(last):
        raise RuntimeError(f"{message}; install a release that it serves")
